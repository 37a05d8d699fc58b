"""report.html: a single self-contained file, with no JavaScript and no network requests.

Modules
-------
voc_fv.evaluation.report.confusion_masks
    Compares predicted and true labels. Every count and gallery is derived from it, so that they are consistent.
voc_fv.evaluation.report.galleries
    Selects the images to show.
voc_fv.evaluation.report.embedded_images
    Encodes them as data URLs.
voc_fv.evaluation.report.charts
    Computes the curves.
voc_fv.evaluation.report.settings
    Selects the settings to list.
voc_fv.evaluation.report.page
    Renders the Jinja templates.
"""
