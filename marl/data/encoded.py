"""Give images or texts the features of a pretrained encoder."""

import hashlib
from dataclasses import replace

from marl.data.dataset import Dataset
from marl.data.encoding import Encoder, Inputs, key_of, text_inputs
from marl.data.images import ImageFiles
from marl.data.pixels import resized, views_by_group

PICTURE_SIZE = 128


def image_inputs(files: ImageFiles, views: range | None = None) -> Inputs:
    """List each image, or each of these augmentations of each image."""
    numbers: list[int | None] = [None] if views is None else list(views)
    keys = [key_of(digest + repr((files.bits, view)).encode()) for digest in files.digests for view in numbers]
    return Inputs("image", keys, lambda i: files.open(i // len(numbers), numbers[i % len(numbers)]))


def encoded(data: Dataset, files: ImageFiles | None, encoder: Encoder, n_views: int, fine_tune: bool) -> Dataset:
    """Encode the files, or else the data's texts.

    To fine-tune, the groups see the model's inputs. The frozen features then still give the things' distances.
    """
    plain = image_inputs(files) if files else text_inputs(data.texts or ())
    result, views = encoder.encode(plain), {}
    count, width = result.features.shape
    if files and n_views:
        for group, numbers in views_by_group(n_views).items():
            inputs = image_inputs(files, numbers)
            rows = encoder.prepare(inputs) if fine_tune else encoder.encode(inputs).features
            views[group] = rows.reshape(count, -1, *rows.shape[1:])
    elif fine_tune:
        views = dict.fromkeys(("speaker", "listener"), encoder.prepare(plain, data.preparation.input_shape)[:, None])
    use = "to be fine-tuned" if fine_tune else "frozen; features centred, with one scale"
    notes = [f"encoder: {encoder.name} at revision {encoder.revision[:12]}, {use}", *data.notes]
    if cut := int(result.cut.sum()):
        notes.append(f"{cut:,} texts reach the model's limit of tokens, where it cuts them")
    made = replace(data.preparation, encoder=encoder.name, revision=encoder.revision, encoder_version=encoder.version)
    return replace(
        data,
        features=result.features,
        # Features that hardly vary in training would be blown up by scales of their own, and distances would change.
        one_scale=True,
        views=views,
        digests=result.digests,
        fingerprint=hashlib.sha256(repr((data.fingerprint, encoder.revision)).encode()).hexdigest(),
        notes=notes,
        preparation=replace(made, shape=(width,), input_shape=views["speaker"].shape[2:] if fine_tune else ()),
        pictures=(lambda row: resized(files.open(row), PICTURE_SIZE)) if files else None,
    )
