"""Build a study's components from the registry, and derive the cache key of each task."""

import platform
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from catebench.errors import NotApplicable, UserError, format_error
from catebench.learners.adapters.wrapper import has_own_fit, wrap_estimator
from catebench.learners.base import Learner, TwoStageLearner
from catebench.models.model import Model, build_model
from catebench.nuisances.cross_fitting import NuisanceSettings
from catebench.registry import REGISTRIES, learners
from catebench.runner.tasks import Task
from catebench.seeds import compute_digest
from catebench.source_fingerprint import compute_fingerprint, compute_package_fingerprint
from catebench.study import ComponentConfig
from catebench.types import Array, Sample

_LIBRARIES = ("numpy", "scipy", "pandas", "scikit-learn", "lightgbm", "econml", "causalml", "xgboost", "xgboost-cpu")
_FITTING_FILES = (
    *("pseudo.py", "scoring.py", "seeds.py", "simplex.py", "types.py", "warning_counts.py"),
    *("data/covariates.py", "data/validation.py", "learners/**/*.py", "models/**/*.py", "nuisances/**/*.py"),
    *("runner/components.py", "runner/planner.py", "runner/tasks.py"),
)


@cache
def get_library_versions() -> dict[str, str]:
    """Return the versions of Python and of the libraries that fits depend on."""
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):  # an extra that is not installed
            versions[library] = version(library)
    return versions


FITTING_CODE = compute_package_fingerprint(*_FITTING_FILES)
SHARED_CODE = compute_digest(FITTING_CODE, get_library_versions(), platform.machine())
"""Part of every key. It is computed at import, when the files match the code that runs."""


class ComponentFactory:
    """Builds each `ComponentConfig` of a study once."""

    def __init__(self) -> None:
        self._models: dict[ComponentConfig, Model] = {}
        self.model_configs: dict[Model, ComponentConfig] = {}
        self.get_identity = cache(self._compute_identity)
        self._get_source = cache(_get_current_source)

    def build_model(self, config: ComponentConfig) -> Model:
        """Build the base model that ``config`` describes."""
        if config not in self._models:
            try:
                self._models[config] = build_model(config.name, config.params)
            except UserError as error:
                raise type(error)(f"model={config.option}: {error}") from error
            self.model_configs[self._models[config]] = config
        return self._models[config]

    def build_nuisance_settings(self, config: ComponentConfig | None) -> NuisanceSettings:
        """Build the settings of a ``first_stage`` or ``nuisance`` option."""
        if config is None:
            return NuisanceSettings(None, None)
        models = {role: self.build_model(model) for role, model in config.models.items()}
        folds, clip = config.params["folds"], config.params["clip"]
        return NuisanceSettings(models.get("outcome"), models.get("propensity"), folds, clip)

    def build_learner(
        self, config: ComponentConfig, model: ComponentConfig | None, first_stage: ComponentConfig | None, seed: int
    ) -> Learner:
        """Build an unfitted learner, with its base model and first stage."""
        learner_class: Any = learners[config.name].target
        is_wrapped = has_own_fit(learner_class)
        if is_wrapped and first_stage and first_stage.uses_truth:
            raise NotApplicable(f"The learner {config.option} fits its own first stage, and cannot take the true one.")
        arguments: dict[str, Any] = {"random_state": seed, **({"model": self.build_model(model)} if model else {})}
        if first_stage and (is_wrapped or issubclass(learner_class, TwoStageLearner)):
            settings = vars(self.build_nuisance_settings(first_stage))
            arguments |= {key: value for key, value in settings.items() if value is not None}
        try:
            build = partial(wrap_estimator, learner_class) if is_wrapped else learner_class
            learner = build(**arguments, **config.params)
            learner.validate_parameters()
        except NotApplicable:
            raise
        except (TypeError, ValueError) as error:
            raise UserError(f"learner={config.option} cannot be built. {format_error(error)}") from error
        return learner

    def _compute_identity(self, config: ComponentConfig) -> tuple[str, bool]:
        """Digest a component's name, parameters and source, never its label. Also return whether it is cacheable."""
        source = self._get_source(config.group, config.name)
        return compute_digest(config.name, config.params, source), source is not None


def _get_current_source(group: str, name: str) -> str | None:
    component = REGISTRIES[group][name]
    # If a file was edited after its import, this process and a new worker would run different code.
    is_unchanged = not component.source or compute_fingerprint(component.target) == component.source
    return component.source if is_unchanged else None


class TaskIndex:
    """The tasks of one trial, each under a key that covers everything that can change its result."""

    def __init__(self, factory: ComponentFactory, seed: int) -> None:
        self._factory, self._seed = factory, seed
        self._tasks: dict[str, Task] = {}
        self._row_digests: dict[Sample, tuple[str, str]] = {}

    def get_task(
        self,
        function: Callable[..., Array],
        arguments: tuple[Any, ...],
        identity: Any,
        configs: Sequence[ComponentConfig],
        **fields: Any,
    ) -> Task:
        """Return the one task for this call. ``identity`` covers the arguments that ``configs`` and the seed do not."""
        identities = [self._factory.get_identity(config) for config in configs]
        inputs = fields.get("inputs", {})
        upstream = {
            name: source.key if isinstance(source, Task) else compute_digest(source) for name, source in inputs.items()
        }
        key = compute_digest([SHARED_CODE, function.__name__, self._seed, identity, identities, upstream])
        cacheable = all(flag for _, flag in identities) and all(
            source.cacheable for source in inputs.values() if isinstance(source, Task)
        )
        model = next((config.label for config in configs if config.group == "model"), "")
        return self._tasks.setdefault(key, Task(key, function, arguments, model=model, cacheable=cacheable, **fields))

    def get_row_digest(self, sample: Sample, with_outcome: bool = True) -> str:
        """Digest the rows themselves, so that any change to a generator or a file changes the key."""
        if sample not in self._row_digests:
            arrays = {name: values for name, values in sample.get_row_arrays().items() if name != "y"}
            # A pipeline can select by name, dtype or level. The repr of a categorical dtype truncates its categories.
            schema = [
                repr((column.name, column.dtype, column.levels, list(getattr(column.dtype, "categories", ()))))
                for column in sample.schema
            ]
            digest = compute_digest(
                list(arrays), *arrays.values(), sample.categorical, list(map(str, sample.columns)), schema
            )
            self._row_digests[sample] = digest, compute_digest(digest, sample.y, sample.binary)
        return self._row_digests[sample][with_outcome]
