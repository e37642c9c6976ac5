"""The order of a network's layers, for rates that fall with depth."""

from itertools import chain
from typing import Any

from torch import nn


def list_layers(network: Any) -> list[list[nn.Parameter]]:
    """The stem's parameters, then each block's. The final norm, pooling and projections are in none."""
    network = getattr(network, "trunk", network)  # open_clip's wrapper of a timm model
    if hasattr(network, "group_matcher"):
        return _timm_layers(network)
    groups = [members for name, members in network.layer_groups() if name != "proj"]
    final_norm = getattr(network, "ln_post", None)  # open_clip counts it with the last block
    return [
        [weight for member in members if member is not final_norm for weight in _parameters(member)]
        for members in groups
    ]


def _parameters(member: nn.Module | nn.Parameter) -> list[nn.Parameter]:
    return [member] if isinstance(member, nn.Parameter) else list(member.parameters())


def _timm_layers(network: Any) -> list[list[nn.Parameter]]:
    from timm.models._manipulate import MATCH_PREV_GROUP, group_with_matcher

    matcher = network.group_matcher()
    for group, rules in matcher.items() if isinstance(matcher, dict) else ():
        if group == "head":
            matcher[group] = None
        elif isinstance(rules, list):
            # timm counts the final norm with the last block, by a rule with no number that joins the one before.
            matcher[group] = [(rule, suffix) for rule, suffix in rules if suffix != MATCH_PREV_GROUP or r"\d" in rule]
    # What no rule matches comes last. The nameless entry makes sure that there is such a group.
    named = chain(network.named_parameters(), [("", None)])
    *layers, _ = group_with_matcher(named, matcher, return_values=True).values()
    return layers
