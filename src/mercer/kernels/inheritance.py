"""Stops a subclass with a new formula from inheriting what is only valid for its parent's formula.

A subclass of `RBF` that overrides `profile` must not keep the Gaussian's spectral density, nor one
of `Linear` its explicit features. `Kernel.__init_subclass__` therefore resets such members to the
nearest definition that is still valid, which is at worst the generic one of a base class.
"""

from collections.abc import Sequence

#: The names of the members of a kernel class that are derived from one particular formula.
_DERIVED_MEMBERS = (
    "compute_features",
    "center_linear_terms",
    "compute_gradient",
    "_scale_exponents",
    "sample_frequencies",
    "profile_bound",
)


def withdraw_formula_members(cls: type, formula_members: Sequence[str]) -> None:
    """Reset each member that kernel class `cls` inherits from a class with another formula.

    Two classes have the same formula if they share all the attributes named in `formula_members`.
    """
    for name in _DERIVED_MEMBERS:
        owners = [base for base in cls.__mro__ if name in vars(base)]
        valid_owners = (owner for owner in owners if _is_valid_for(cls, owner, formula_members))
        valid_owner = next(valid_owners, None)
        if valid_owner is not None and valid_owner is not owners[0]:
            setattr(cls, name, vars(valid_owner)[name])


def _is_valid_for(cls: type, owner: type, formula_members: Sequence[str]) -> bool:
    """Return whether the members that base class `owner` defines hold for kernel class `cls`.

    They do if `owner` is marked as independent of the formula, or if `cls` overrides none of the
    attributes named in `formula_members`, which define the formula.
    """
    # A mixin has no formula, so it refers to that of the first kernel class that includes it.
    declaring_class = next(
        base
        for base in reversed(cls.__mro__)
        if owner in base.__mro__ and hasattr(base, "_formula_members")
    )
    return bool(vars(owner).get("_is_formula_independent")) or all(
        getattr(cls, name, None) is getattr(declaring_class, name, None) for name in formula_members
    )
