"""The public Python API over the pipeline: functions of arrays, and scikit-learn estimators."""
