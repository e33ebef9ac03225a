"""Which shortcuts the decoding of a batch's shots may take."""

import math
from collections.abc import Callable, Sequence

from loaders.augment.geometry import Geometry
from loaders.stages.context import Context
from loaders.stages.request import Form, Shot

OVERSAMPLING = math.sqrt(2)
"""A codec's own reduction filters crudely, so at least this much is left to the render's."""


def choose_forms(
    shots: Sequence[Shot], context: Context, geometry: Callable[[], Geometry]
) -> list[Form]:
    """Each depends on its own shot alone, never on the rest of the batch."""
    setup, has_device = context.setup, not context.transfer.renders_in_workers
    if setup.recipe.is_idle and not has_device:
        return [Form()] * len(shots)
    forms = []
    for number, (_, scene, frames) in enumerate(shots):
        on_device, reduced = [], []
        for column in scene.group.columns:
            if column.name not in setup.schema.map_fields:
                continue
            decoder = setup.decoders.of(column)
            if has_device and decoder.parts(decoder.shape(scene)):
                on_device.append(decoder)
            if decoder.codec.reductions and not setup.recipe.is_idle:
                shrinking = geometry().reduction.reshape(len(shots), len(frames), 2)[number].min()
                shrinking *= scene.size_of(column.name)[1] / scene.info.size[1]
                if fitting := [
                    f for f in decoder.codec.reductions if f * OVERSAMPLING <= shrinking
                ]:
                    reduced.append((column.name, max(fitting)))
        forms.append(Form(tuple(on_device), tuple(reduced)))
    return forms
