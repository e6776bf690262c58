"""A hand-written backward pass that, unlike `jax.custom_vjp`, leaves forward mode working.

The function's derivative is one opaque linear operation. Evaluated, it is the ordinary JVP;
transposed, which is what `jax.grad` does to it, it is the hand-written pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ssm_hybrid.scan.arguments import usual_promotion

Arrays = Sequence[Any]
LinearMap = Callable[[Arrays, Arrays], Arrays]


def with_backward(
    forward: Callable[[Any], tuple[Any, Any]], backward: Callable[[Any, Any, Any], Any]
) -> Callable[[Any], Any]:
    """The function `inputs → outputs`, where `forward(inputs)` returns `(outputs, saved)`.

    `backward(inputs, saved, cotangents)` returns the inputs' cotangents, with `None` for integer
    and boolean inputs. Where no gradient is taken, XLA drops `saved` as dead code.
    """

    # JAX may trace these long after the call, under whatever rules are then in force.
    forward, backward = usual_promotion()(forward), usual_promotion()(backward)

    def function(inputs: Any) -> Any:
        return forward(inputs)[0]

    wrapped = jax.custom_jvp(function)

    @wrapped.defjvp
    def rule(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
        outputs, saved = forward(*primals)
        results, result_tree = jax.tree.flatten(outputs)
        known, known_tree = jax.tree.flatten((outputs, *primals, saved))
        linear, tangent_tree = jax.tree.flatten(inexact_only(*primals, *tangents))

        def push(known: Arrays, tangents: Arrays) -> Arrays:
            _, inputs, _ = jax.tree.unflatten(known_tree, known)
            moving, restricted = _restrict_to_inexact(function, inputs)
            changes = jax.tree.unflatten(tangent_tree, tangents)
            return jax.tree.leaves(jax.jvp(restricted, (moving,), (changes,))[1])

        def pull(known: Arrays, cotangents: Arrays) -> Arrays:
            _, inputs, saved = jax.tree.unflatten(known_tree, known)
            d_outputs = jax.tree.unflatten(result_tree, cotangents)
            return jax.tree.leaves(backward(inputs, saved, d_outputs))

        changes = _derivative.bind(
            *known, *linear, push=push, pull=pull, n_known=len(known), n_out=len(results)
        )
        return outputs, jax.tree.unflatten(result_tree, changes)

    return wrapped


def inexact_only(like: Any, tree: Any) -> Any:
    """`tree`, with `None` wherever `like` holds integers or booleans."""
    return jax.tree.map(
        lambda x, y: y if jnp.issubdtype(x.dtype, jnp.inexact) else None, like, tree
    )


def vjp_of_inexact(function: Callable[[Any], Any], inputs: Any) -> tuple[Any, Callable]:
    """`jax.vjp` of a function of one pytree, giving `None` for its integers and booleans."""
    moving, restricted = _restrict_to_inexact(function, inputs)
    outputs, pullback = jax.vjp(restricted, moving)
    return outputs, jax.tree_util.Partial(_first, pullback)  # a pytree, so it can be saved


def _first(pullback: Callable[[Any], tuple], cotangents: Any) -> Any:
    return pullback(cotangents)[0]


def _restrict_to_inexact(function: Callable[[Any], Any], inputs: Any) -> tuple[Any, Callable]:
    """The differentiable part of `inputs`, and `function` as a function of that part alone."""

    def restricted(moving: Any) -> Any:
        return function(jax.tree.map(lambda x, y: x if y is None else y, inputs, moving))

    return inexact_only(inputs, inputs), restricted


# Operands are `n_known` constants, of which the first `n_out` have the types of the results,
# followed by the tangents in which the operation is linear.
_derivative = Primitive("scan_derivative")
_derivative.multiple_results = True


def _evaluate(*operands: Any, push: LinearMap, n_known: int, **_: Any) -> Arrays:
    return push(operands[:n_known], operands[n_known:])


def _transpose(cotangents: Arrays, *operands: Any, pull: LinearMap, n_known: int, **_: Any) -> list:
    known = operands[:n_known]
    pulled = pull(known, [ad.instantiate_zeros(x) for x in cotangents])
    linear = zip(operands[n_known:], pulled, strict=True)
    return [None] * n_known + [y if ad.is_undefined_primal(x) else None for x, y in linear]


def _differentiate(operands: Arrays, tangents: Arrays, **params: Any) -> Any:
    moving, restricted = _restrict_to_inexact(lambda x: _evaluate(*x, **params), list(operands))
    changes = jax.tree.map(
        lambda _, change: ad.instantiate_zeros(change),
        moving,
        [None if x is None else change for x, change in zip(moving, tangents, strict=True)],
    )
    return jax.jvp(restricted, (moving,), (changes,))


def _batch(
    operands: Arrays, axes: Arrays, *, push: LinearMap, pull: LinearMap, **counts: int
) -> tuple[Arrays, list[int]]:
    operands = jax.vmap(lambda *x: x, tuple(axes))(*operands)
    results = _derivative.bind(*operands, push=jax.vmap(push), pull=jax.vmap(pull), **counts)
    return results, [0] * len(results)


_derivative.def_impl(_evaluate)
_derivative.def_abstract_eval(lambda *types, n_out, **_: types[:n_out])
mlir.register_lowering(_derivative, mlir.lower_fun(_evaluate))
ad.primitive_transposes[_derivative] = _transpose
ad.primitive_jvps[_derivative] = _differentiate
batching.primitive_batchers[_derivative] = _batch
