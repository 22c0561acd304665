"""Reading labeled datasets in the formats that annotation tools export.

`read_dataset` runs these steps:

1. `directory_layout` lists the images and the label files.
2. `discovery` parses each label file into `ImageAnnotations`, with a parser from `formats`.
3. `image_matching` resolves the image that each `ImageAnnotations` refers to.
4. `splits` selects the images of the requested split.
5. `conflicts` selects one `ImageAnnotations` per image, and `class_mapping` assigns class IDs.
6. `coordinates` normalizes the annotations to the upright image.
"""

from tassel_edge.datasets.labels.dataset import Dataset, LabeledImage, LabelKind
from tassel_edge.datasets.labels.file_names import Split
from tassel_edge.datasets.labels.reader import list_images, read_dataset, reject_validation_data

__all__ = [
    "Dataset",
    "LabelKind",
    "LabeledImage",
    "Split",
    "list_images",
    "read_dataset",
    "reject_validation_data",
]
