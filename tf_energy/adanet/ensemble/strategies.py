"""Strategies: which subnetworks go together in a candidate ensemble."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Iterable, Sequence

from tf_energy.adanet.subnetwork import Builder


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A group of subnetworks to ensemble.

    Attributes:
        name: Unique within an iteration.
        subnetwork_builders: The builders of its new members.
        previous_ensemble_subnetwork_builders: The builders of the old members to keep. The other
            members of the previous ensemble are pruned.
    """

    name: str
    subnetwork_builders: Sequence[Builder]
    previous_ensemble_subnetwork_builders: Sequence[Builder] | None

    def __post_init__(self) -> None:
        for field in ("subnetwork_builders", "previous_ensemble_subnetwork_builders"):
            object.__setattr__(self, field, tuple(getattr(self, field) or ()))


class Strategy(abc.ABC):
    """Groups an iteration's builders into candidates.

    >>> class KeepTwo(Strategy):
    ...     def generate_ensemble_candidates(self, builders, previous_builders):
    ...         return [Candidate(new.name, [new], previous_builders[-2:]) for new in builders]
    """

    @abc.abstractmethod
    def generate_ensemble_candidates(
        self,
        subnetwork_builders: Sequence[Builder],
        previous_ensemble_subnetwork_builders: Sequence[Builder] | None,
    ) -> Iterable[Candidate]:
        """Proposes the ensembles to train and compare.

        Args:
            subnetwork_builders: What the generator proposed.
            previous_ensemble_subnetwork_builders: A distinct builder for each member of the best
                ensemble so far, oldest first.

        Returns:
            At least one candidate, each with a name of its own.
        """


class SoloStrategy(Strategy):
    """Each new subnetwork alone: model selection.

    >>> from tf_energy.adanet import simple_dnn
    >>> builders = simple_dnn.Generator().generate_candidates(None, 0, [], [])
    >>> [each.name for each in SoloStrategy().generate_ensemble_candidates(builders, None)]
    ['linear_solo', '1_layer_dnn_solo']
    """

    def generate_ensemble_candidates(
        self,
        subnetwork_builders: Sequence[Builder],
        previous_ensemble_subnetwork_builders: Sequence[Builder] | None,
    ) -> list[Candidate]:
        """Returns `<builder>_solo` for each builder."""
        return [Candidate(f"{new.name}_solo", [new], None) for new in subnetwork_builders]


class GrowStrategy(Strategy):
    """The previous ensemble plus one new subnetwork.

    >>> from tf_energy.adanet import simple_dnn
    >>> builders = simple_dnn.Generator().generate_candidates(None, 0, [], [])
    >>> [each.name for each in GrowStrategy().generate_ensemble_candidates(builders, None)]
    ['linear_grow', '1_layer_dnn_grow']
    """

    def generate_ensemble_candidates(
        self,
        subnetwork_builders: Sequence[Builder],
        previous_ensemble_subnetwork_builders: Sequence[Builder] | None,
    ) -> list[Candidate]:
        """Returns `<builder>_grow` for each builder."""
        kept = previous_ensemble_subnetwork_builders
        return [Candidate(f"{new.name}_grow", [new], kept) for new in subnetwork_builders]


class AllStrategy(Strategy):
    """The previous ensemble plus all new subnetworks.

    >>> from tf_energy.adanet import simple_dnn
    >>> builders = simple_dnn.Generator().generate_candidates(None, 0, [], [])
    >>> [each.name for each in AllStrategy().generate_ensemble_candidates(builders, None)]
    ['all']
    """

    def generate_ensemble_candidates(
        self,
        subnetwork_builders: Sequence[Builder],
        previous_ensemble_subnetwork_builders: Sequence[Builder] | None,
    ) -> list[Candidate]:
        """Returns the one candidate `all`."""
        return [Candidate("all", subnetwork_builders, previous_ensemble_subnetwork_builders)]
