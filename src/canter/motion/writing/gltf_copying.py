"""Copies a glTF document into one that needs no other file, and has no animation yet."""

import json
import mimetypes
from collections.abc import Iterator

import numpy as np

from canter.core.errors import UsageError
from canter.motion.reading.gltf_document import GltfDocument, damaged
from canter.motion.writing.gltf_builder import VERTICES, GltfBuilder, Json

_SIGNATURES = {b"PNG": "png", b"\xff\xd8\xff": "jpeg", b"WEBP": "webp", b"KTX 20": "ktx2"}
_PLAIN_EXTENSIONS = ("KHR_", "EXT_texture_", "VRM")
"""Extensions with these prefixes name no accessor, and name a buffer view only as `bufferView`."""
_WEIGHT_ROUNDING = 2e-7
"""By how much the Khronos validator lets each skin weight of a vertex put their sum off 1."""


def self_contained(document: GltfDocument) -> GltfBuilder:
    """A copy of `document` without its animations, and with its buffers and images embedded."""
    kept = {key: x for key, x in document.content.items() if key not in ("animations", "buffers")}
    builder = GltfBuilder(json.loads(json.dumps(kept)))
    try:
        _copy_views(builder, document)
        _normalise_weights(builder, document)
    except UsageError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError):
        # The reader's checks leave out meshes and extensions, which only this copy looks into.
        raise damaged(document.file, "a mesh or an extension has data that does not fit") from None
    for index, image in enumerate(builder.content.get("images", [])):
        if uri := image.pop("uri", None):
            data = document.image(index)
            kinds = (f"image/{kind}" for mark, kind in _SIGNATURES.items() if mark in data[:12])
            image["mimeType"] = next(kinds, image.get("mimeType") or mimetypes.guess_type(uri)[0])
            image["bufferView"] = builder.add("bufferViews", builder.store(data))
    return builder


def _copy_views(builder: GltfBuilder, document: GltfDocument) -> None:
    """Copy the buffer views' bytes. Those of the old animations are dropped, where that is safe."""
    content, views = builder.content, list(range(len(document.content["bufferViews"])))
    if all(name.startswith(_PLAIN_EXTENSIONS) for name in content.get("extensionsUsed", [])):
        _drop_unused(content, "accessors", list(_accessor_references(content)))
        views = _drop_unused(content, "bufferViews", list(_view_references(content)))
    for view, index in zip(content["bufferViews"], views, strict=True):
        view |= builder.store(document.view(index))
        view.pop("extensions", None)  # They point to compressed copies in the old buffers.


def _drop_unused(content: Json, kind: str, references: list[tuple[Json, str]]) -> list[int]:
    """Keep only the items that `references` name, renumber those, and return their old indices.

    A reference is a JSON object, and the key under which it holds an index.
    """
    used = sorted({holder[key] for holder, key in references})
    content[kind], places = [content[kind][x] for x in used], {x: n for n, x in enumerate(used)}
    for holder, key in references:
        holder[key] = places[holder[key]]
    return used


def _accessor_references(content: Json) -> Iterator[tuple[Json, str]]:
    for primitive in _primitives(content):
        for attributes in (primitive["attributes"], *primitive.get("targets", [])):
            yield from ((attributes, name) for name in attributes)
        if "indices" in primitive:
            yield primitive, "indices"
    skins, key = content.get("skins", []), "inverseBindMatrices"
    yield from ((skin, key) for skin in skins if key in skin)


def _view_references(content: Json) -> Iterator[tuple[Json, str]]:
    waiting: list[object] = [content]
    while waiting:
        if isinstance(value := waiting.pop(), list):
            waiting += value
        elif isinstance(value, dict):
            waiting += [each for key, each in value.items() if key != "extras"]
            if "bufferView" in value:
                yield value, "bufferView"


def _normalise_weights(builder: GltfBuilder, document: GltfDocument) -> None:
    """Make each vertex's skin weights add up to 1, as glTF demands and many exporters do not."""
    replaced: dict[tuple[int, ...], list[int]] = {}
    for old, new in zip(_primitives(document.content), _primitives(builder.content), strict=True):
        sets = {name: x for name, x in old["attributes"].items() if name.startswith("WEIGHTS_")}
        if sets and (key := tuple(sets.values())) not in replaced:
            weights = [document.accessor(index) for index in key]
            sums = np.hstack(weights).sum(1, keepdims=True)
            allowed = _WEIGHT_ROUNDING * np.count_nonzero(np.hstack(weights), axis=1, keepdims=True)
            # Weights that are compressed, as by Draco, read as zeros and stay as they are.
            is_off = sums.all() and (np.abs(sums - 1) > allowed).any()
            replaced[key] = [builder.accessor(x / sums, VERTICES) for x in weights if is_off]
        if sets:
            new["attributes"].update(zip(sets, replaced[key], strict=False))


def _primitives(content: Json) -> list[Json]:
    return [primitive for mesh in content.get("meshes", []) for primitive in mesh["primitives"]]
