"""A restore of a part of an optimizer or a scheduler: the target's own state stands in for the rest."""

from typing import Any

from confser.checkpoint import Action, ArraySource, Matcher, PlanningAdapter, Strided, describe, nodes


class CompletingAdapter(PlanningAdapter):
    def plan_part(self, value: Any, saved: nodes.Selected, path: str, matcher: Matcher) -> Action:
        self.note(value, matcher.peers)
        own = {key: part for key, part in self.get_state(value, matcher.peers).items() if key != nodes.NOTES}
        chosen = nodes.Selected({key: node for key, node in saved.children.items() if key != nodes.NOTES})
        fills = matcher.plan.fills
        before = len(fills)
        action = self.plan(value, _completed(chosen, describe(own), path, matcher) or saved, path, matcher)
        fills[before:] = [fill for fill in fills[before:] if not _is_same_memory(fill.source, fill.sink)]
        return action

    def set_state(self, value: Any, state: Any, peers: Any) -> Any:
        """Its plan has done all."""
        return value


def whole(saved: nodes.Node, path: str, matcher: Matcher) -> "nodes.Node | None":
    if not isinstance(saved, nodes.Selected):
        return saved
    if saved.whole is None:
        matcher.problem(path, "it can only be restored whole")
    return saved.whole


def _completed(
    saved: nodes.Node, own: "nodes.Node | None", path: str, matcher: Matcher
) -> "nodes.Node | None":
    if isinstance(saved, ArraySource) and isinstance(own, ArraySource) and saved.shape != own.shape:
        matcher.problem(path, f"the checkpoint has shape {saved.shape}, the target {own.shape}")
    if not isinstance(saved, nodes.Selected) or not isinstance(own, nodes.DictNode | nodes.ListNode):
        return whole(saved, path, matcher) or own
    children = dict(own.children)
    for key in children.keys() - saved.children.keys():
        matcher.require_unselected(nodes.join(path, key))
    for key, node in saved.children.items():
        if (child := _completed(node, children.get(key), nodes.join(path, key), matcher)) is not None:
            children[key] = child
    return type(own)(children)


def _is_same_memory(a: ArraySource, b: ArraySource) -> bool:
    return isinstance(a, Strided) and isinstance(b, Strided) and (a.space, a.address) == (b.space, b.address)
