"""Write api.md from the docstrings: ``python docs/api.py``."""

import inspect
import re
from importlib import import_module
from pathlib import Path

import altmin

PAGE = Path(__file__).with_suffix(".md")
INTRODUCTION = """# API reference

Every public name. `help(name)` describes its arguments, and its link leads to its page. `…` stands
for the [keywords that all solvers share](solvers.md#shared-keywords). `python docs/api.py` writes
this page from the docstrings.
"""
PACKAGES = (
    "altmin",
    "altmin.imaging",
    "altmin.estimators",
    "altmin.operators",
    "altmin.metrics",
    "altmin.diagnostics",
    "altmin.experiments",
    "altmin.report",
    "altmin.synthetic",
    "altmin.synthetic.scans",
    "altmin.synthetic.microscopy",
)
# The documented methods and properties of each public class. All other members are internal.
PUBLIC_MEMBERS = {
    "Bounds": ["value"],
    "CompletionModel": ["std", "predict", "fold_in", "save", "load", "ids"],
    "CompletionResult": ["row_ids", "column_noise", "std", "save"],
    "CompressiveResult": ["basis", "encode"],
    "Convergence": ["plot"],
    "Hadamard": ["pattern"],
    "LowRank": ["rank", "at", "to_dense", "svd", "singular_values", "truncated", "norm"],
    "LowRankImputer": ["transform"],
    "MatrixStack": ["matrices"],
    "MultiLabelClassifier": ["decision_function", "predict_proba", "predict", "top_k", "score"],
    "NMF": ["transform"],
    "Operator": ["shape", "to_dense"],
    "Optics": ["from_toml", "sines", "steps", "upsampling", "pupil"],
    "Plan": ["summary"],
    "Problem": ["solve"],
    "Recommender": [
        "fit",
        "model",
        "users",
        "knows",
        "predict",
        "recommend",
        "similar_items",
        "fold_in",
        "score",
        "evaluate",
        "save",
        "load",
    ],
    "ReducedRankRegressor": ["score"],
    "Result": ["summary", "plot"],
    "RobustPCA": ["transform"],
    "Stack": ["project", "back_project"],
    "SubspaceTracker": ["fit", "partial_fit"],
    "Table": ["where", "distinct", "save"],
    "Transition": ["plot"],
    "Wavelets": ["bands"],
}
TYPES_WITHOUT_CONSTRUCTOR = altmin.Result, altmin.Verdict, Exception, dict
SHARED = {"method", "tol", "max_iter", "start", "rng", "workers", "progress", "callback", "truth"}
# A name's page is that of the last part of its module's path that has one. Most share their name.
PAGES = {
    "_background": "video",
    "core": "solvers",
    "driver": "extending",
    "factors": "pca",
    "imputer": "completion",
    "_mri": "mri",
    "multilabel": "regression",
    "nmf": "pca",
    "regressor": "regression",
    "report": "commands",
    "robust_pca": "pca",
    "_ct": "ct",
    "_ptychography": "ptychography",
}


def list_public_names(module):
    """The module's exported names, or else the public ones that it defines."""
    defined_names = [
        name
        for name, value in vars(module).items()
        if callable(value) and value.__module__.startswith(module.__name__) and name[0] != "_"
    ]
    names = getattr(module, "__all__", defined_names)
    return sorted((n for n in names if not inspect.ismodule(getattr(module, n))), key=str.lower)


def format_signature(value):
    """The arguments, without their types."""
    if inspect.isclass(value) and issubclass(value, TYPES_WITHOUT_CONSTRUCTOR):
        return ""
    parameters = dict(inspect.signature(value).parameters)
    shared = SHARED if set(parameters) >= SHARED - {"truth"} else set()
    own_parameters = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in parameters.items()
        if name not in {*shared, "self"}
    ]
    listed = re.sub(
        r"<(?:class '|function )(\w+)[^>]*>", r"\1", str(inspect.Signature(own_parameters))[1:-1]
    )
    return f"({listed.replace('=<factory>', '={}')}{', …' if shared else ''})"


def get_summary(value):
    return " ".join((value.__doc__ or "").strip().split("\n\n")[0].split()).replace("``", "`")


def iter_entries(name, value):
    """The line of a name, and those of its documented methods and properties."""
    if not callable(value):
        yield f"- `{name}`: a table of {', '.join(f'`{key}`' for key in value)}."
        return
    stems = [PAGES.get(part, part) for part in value.__module__.split(".")]
    pages = [stem for stem in stems if PAGE.with_stem(stem).exists()]
    label = f"[`{name}`]({pages[-1]}.md)" if pages else f"`{name}`"
    arguments = format_signature(value)
    yield f"- **{label}**{arguments and f'`{arguments}`'}<br>{get_summary(value)}"
    for member_name in PUBLIC_MEMBERS.get(name, ()):
        member = getattr(value, member_name)
        arguments = format_signature(member) if callable(member) else ""
        yield f"  - `.{member_name}{arguments}`: {get_summary(member)}"


def render_page():
    lines = [INTRODUCTION]
    for module in map(import_module, PACKAGES):
        lines.append(f"## {module.__name__}\n\n{get_summary(module)}\n")
        for name in list_public_names(module):
            lines += iter_entries(name, getattr(module, name))
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
