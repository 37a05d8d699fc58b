"""One-vs-rest linear classifiers on image vectors, with their cross-validation and calibration.

Array shapes use N for the number of images, D for the vector dimension and C for the number of classes. A label is
1 (present), −1 (absent) or 0 (the row is excluded for that class). The parameter `c` is the SVM's inverse
regularization strength.
"""
