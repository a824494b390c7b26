"""Introspection of solver signatures, and the mapping of a file's variables to arguments."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

from typer import Option

import altmin
from altmin.cli.options import SolverOptions
from altmin.core.errors import InputError

if TYPE_CHECKING:
    from altmin.io.variables import Variables

# Solver keywords from which no option is generated.
_PYTHON_ONLY_KEYWORDS = {"callback", "progress", "columns", "checkpoint"}


def list_problem_names() -> list[str]:
    """Return the names of the public functions of `altmin.solvers`, without importing them."""
    stub = Path(altmin.__file__).with_suffix(".pyi").read_text("utf-8")
    return sorted(re.findall(r"^from \.solvers\S* import ([a-z_]+) ", stub, re.MULTILINE))


@dataclass(frozen=True)
class SolverSignature:
    """A solver's parameters, classified by whether a file or an option supplies them."""

    solver: Callable[..., Any]
    required: list[str]
    optional: list[str]
    """The keywords that a file may supply: arrays, and `shape`."""
    options: list[inspect.Parameter]
    """The solver-specific keywords that have a command-line form, annotated for Typer."""

    @classmethod
    def from_name(cls, name: str) -> "SolverSignature":
        solver = getattr(altmin, name)
        signature = cls(solver, [], [], [])
        excluded = _PYTHON_ONLY_KEYWORDS | {field.name for field in fields(SolverOptions)}
        for key, parameter in inspect.signature(solver, eval_str=True).parameters.items():
            if key in excluded or parameter.kind is parameter.VAR_KEYWORD:
                continue
            if parameter.default is parameter.empty:
                signature.required.append(key)
                continue
            if option := _build_option(parameter, _get_parameter_help(solver, key)):
                signature.options.append(option)
            if not option or key == "shape":
                signature.optional.append(key)
        return signature

    def read_arguments(
        self, path: Path, mappings: Sequence[str]
    ) -> tuple[dict[str, Any], set[str], list[str]]:
        """Load the solver's arguments from `path`, given the --use `mappings`.

        Returns
        -------
        arguments : dict
        matlab_names : set of str
            The names of the arguments that came from a MATLAB file.
        notes : list of str
            The variables that were used and unused.
        """
        from altmin.io.formatting import format_names, quote_text
        from altmin.io.matlab import is_matlab_file
        from altmin.io.variables import open_variables

        variables = open_variables(path)
        self._add_operator(variables)
        file_variables = list(variables)
        sources = self._parse_mappings(mappings, variables)
        for name in self.required + self.optional:
            unassigned = [key for key in file_variables if key not in sources.values()]
            if name not in sources and (variable := self._find_variable(name, unassigned)):
                sources[name] = variable
        for name in self.required:
            if sources.get(name) not in variables:
                contents = format_names(list(map(quote_text, file_variables)), 20) or "nothing"
                raise InputError(
                    f"{path} has no variable {quote_text(sources.get(name, name))}. It contains "
                    f"{contents}. Select the variable for {name} with --use {name}=NAME."
                )
        for variable in sources.values():
            if variable not in variables:
                raise InputError(f"{path} has no variable {quote_text(variable)}.")
        arguments = {
            name: _convert_scalars(name, variables[variable]())
            for name, variable in sources.items()
        }
        descriptions = (
            _describe_argument(name, arguments[name], variable)
            for name, variable in sources.items()
        )
        notes = [f"Read {path.name}: {'; '.join(descriptions)}."]
        if unused := [quote_text(key) for key in file_variables if key not in sources.values()]:
            notes.append(f"Variables not used: {format_names(unused)}.")
        matlab_names = {
            name for name in sources if is_matlab_file(path) and sources[name] in file_variables
        }
        return arguments, matlab_names, notes

    def _add_operator(self, variables: "Variables") -> None:
        """If `variables` has no "A", define it from "left" and "right", "masks" or "support"."""
        if "A" in self.required and "A" not in variables and "left" in variables:
            loaders = [variables.pop(name) for name in ("left", "right") if name in variables]
            variables["A"] = lambda: altmin.operators.RankOne(*(load() for load in loaders))
        if "support" in self.optional and "A" not in variables:
            if load_masks := variables.pop("masks", None):
                variables["A"] = lambda: altmin.operators.CodedDiffraction(load_masks())
            elif load_support := variables.get("support"):
                variables["A"] = lambda: altmin.operators.Fourier(load_support().shape)

    def _parse_mappings(self, mappings: Sequence[str], variables: "Variables") -> dict[str, str]:
        """Parse ARGUMENT=NAME pairs. A NAME that is an npy file is added to `variables`."""
        from altmin.io.variables import open_variables

        valid_names = {*self.required, *self.optional, *(option.name for option in self.options)}
        sources = {}
        for mapping in mappings:
            name, _, variable = map(str.strip, mapping.partition("="))
            if name not in valid_names or not variable:
                raise InputError(
                    f"--use takes ARGUMENT=NAME, with one of {', '.join(sorted(valid_names))}; "
                    f"not {mapping!r}."
                )
            if variable.lower().endswith(".npy"):
                (variables[variable],) = open_variables(Path(variable)).values()
            sources[name] = variable
        return sources

    def _find_variable(self, name: str, unassigned: list[str]) -> str | None:
        """Return the variable `name`, or for a required argument the only plausible variable."""
        if name in unassigned:
            return name
        if name not in self.required:
            return None
        candidates = [key for key in unassigned if key not in self.required + self.optional]
        same_name = [key for key in candidates if key.rpartition(".")[2].lower() == name.lower()]
        positional = [key for key in candidates if key == f"arr_{self.required.index(name)}"]
        matches = same_name or positional or (candidates if len(self.required) == 1 else [])
        return matches[0] if len(matches) == 1 else None


def arrange_arrays(arguments: Mapping[str, Any], signals_last: Sequence[str]) -> dict[str, Any]:
    """Return `arguments` in C order and native byte order, with the signal axis first."""
    import numpy as np

    for name in signals_last:
        if getattr(arguments.get(name), "ndim", 0) < 1:
            raise InputError(f"--signals-last names {name!r}, which is no array of this problem.")
    arrays = dict(arguments)
    for name, value in arguments.items():
        if name in signals_last:
            value = value.T if value.ndim < 3 else np.moveaxis(value, -1, 0)
        if type(value) is np.ndarray:
            value = np.ascontiguousarray(value, value.dtype.newbyteorder("="))
        arrays[name] = value
    return arrays


def _convert_scalars(name: str, value: Any) -> Any:
    """Convert a scalar or `shape` to Python numbers. MATLAB stores integers as doubles."""
    if getattr(value, "ndim", None) != 0 and name != "shape":
        return value
    raw_items = value if isinstance(value, list) else value.reshape(-1).tolist()
    items = [
        int(item) if isinstance(item, float) and item.is_integer() else item for item in raw_items
    ]
    return tuple(items) if name == "shape" else items[0]


def _describe_argument(name: str, value: Any, variable: str) -> str:
    size = f"a list of {len(value):,}" if isinstance(value, list) else str(value)[:40]
    if hasattr(value, "shape"):
        size = " × ".join(f"{length:,}" for length in value.shape)
    return f"{name} is {size}" + ("" if variable == name else f", from {Path(variable).name!r}")


def _build_option(parameter: inspect.Parameter, text: str) -> inspect.Parameter | None:
    """Return `parameter` as an option with the default None, or None if it has no text form."""
    accepted_types = _get_accepted_types(parameter.annotation)
    if not accepted_types & {bool, int, float, str, tuple}:
        return None
    flag = "--" + parameter.name.replace("_", "-")
    if accepted_types == {bool}:
        flag += f"/--no-{flag[2:]}"
    value_type = (
        next(iter(accepted_types)) if accepted_types in ({bool}, {int}, {float}, {str}) else None
    )
    settings: dict[str, Any] = {"help": text, "rich_help_panel": "Fitting"}
    if value_type is None:
        settings |= {
            "parser": _parse_value,
            "metavar": "N,N" if tuple in accepted_types else "VALUE",
        }
    option = Option(flag, **settings)
    annotation = Annotated[(value_type or str) | None, option]  # type: ignore[valid-type]
    return parameter.replace(annotation=annotation, default=None)


def _get_accepted_types(annotation: Any) -> set[Any]:
    """Return the types in `annotation` other than None, with unions and literals expanded."""
    origin = get_origin(annotation)
    members = get_args(annotation)
    if origin in (Union, UnionType):
        return set().union(*map(_get_accepted_types, members))
    if origin is Literal:
        return set(map(type, members))
    if origin is tuple and int not in members:
        return {object}
    return {origin or annotation} - {NoneType}


def _parse_value(text: str) -> Any:
    """Parse a number, a shape such as 60,40 or 60x40, or a boolean. Other text is unchanged."""
    if re.fullmatch(r"\d+( *[,x×] *\d+)+", text):
        return tuple(map(int, re.findall(r"\d+", text)))
    for value_type in (int, float):
        try:
            return value_type(text)
        except ValueError:
            continue
    return {"true": True, "false": False}.get(text.lower(), text)


def _get_parameter_help(solver: Callable[..., Any], name: str) -> str:
    """Return the description of the parameter `name` in the NumPy-style docstring of `solver`."""
    entry = rf"^(?:\w+, )*{name}(?:, \w+)*(?: :.*)?\n((?: +.*\n?)+)"
    match = re.search(entry, inspect.getdoc(solver) or "", re.MULTILINE)
    return " ".join(match[1].split()) if match else ""
