"""A cache in words."""

from icon_core.errors import plural, some
from icon_pipeline.schema.caches import CacheSummary
from icon_pipeline.schema.features import BackboneIdentity


def width_in_words(dimensions: int, backbone: BackboneIdentity | None) -> str:
    blocks = " and ".join(map(str, backbone.inner)) if backbone else ""
    return f"{dimensions} dimensions" + (f" with the inner tokens of block {blocks}" if blocks else "")


def cache_facts(summary: CacheSummary) -> dict[str, str]:
    settings, backbone, teaching = summary.settings, summary.settings.backbone, summary.teaching
    facts = {
        "Cache": f"{summary.path} ({'complete' if summary.complete else 'incomplete'})",
        "Backbone": f"{backbone.spec} at {backbone.preprocessing.size} px" if backbone else "not recorded",
    }
    if teaching and teaching.fidelity:
        facts["Taught"] = (
            f"on {teaching.images:,} unlabelled training images; cosine {teaching.fidelity.mean_cosine:.4f} "
            f"to {teaching.own_size} px on {teaching.fidelity.images} others"
        )
    elif teaching:
        facts["Taught"] = "no: every smaller size lost too much"
    if adaptation := summary.adaptation:
        facts["Adapted"] = "no: too few images"
        if adaptation.images:
            task = f" in {adaptation.task}" if adaptation.task is not None else ""
            facts["Adapted"] = f"on {adaptation.images:,} training images of {some(adaptation.classes)}{task}"
    if summary.own_size_fidelity:
        facts["Backbone"] += f", cosine {summary.own_size_fidelity.mean_cosine:.4f} to its own size"
    facts["Features"] = f"{width_in_words(summary.dimensions, backbone)}, {settings.precision}"
    if summary.fidelity:
        facts["Features"] += f", cosine {summary.fidelity.mean_cosine:.4f} to fp32"
    if reduced := summary.jpeg_fidelity:
        facts["JPEGs"] = f"large ones decoded at a reduced size, cosine {reduced.mean_cosine:.4f} to whole"
    facts["Classes"] = f"{summary.classes:,}"
    facts["Texts"] = "none"
    if settings.text:
        facts["Texts"] = "aligned with the images" if settings.text.aligned else "not aligned with the images"
    for name, table in summary.tables.items():
        missing = f", {table.chunks_missing} of {table.chunks} chunks missing" if table.chunks_missing else ""
        facts[name] = plural(table.rows, "row") + missing
    if summary.left_out:
        named = [f"{row.id} ({row.reason})" for row in summary.left_out]
        facts["Left out"] = f"{len(named):,}: {some(named)}"
    if summary.damaged is not None:
        facts["Damaged"] = some(summary.damaged, 20) or "nothing"
    return facts
