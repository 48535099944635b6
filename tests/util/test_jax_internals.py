"""One test for each thing that we assume about JAX's undocumented parts."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import checkify, sparse
from jax.extend.core import Primitive, Var, check_jaxpr
from jax.interpreters import ad, mlir
from jax.sharding import AxisType
from programs import computed_on

from jax_gemv._util import jax_internals, jax_partitioner
from jax_gemv._util.jax_internals import Conjugate, FloatCast, Transpose

probe_p = Primitive("probe")
probe_p.def_abstract_eval(lambda aval, look: aval)
mlir.register_lowering(probe_p, lambda ctx, v, look: [look(ctx, v) or v], cacheable=False)
A = np.ones((4, 8, 2), np.float32)


def seen(question, around=lambda probe: probe, argument=A, lower=lambda traced: traced.lower()):
    """What `question(ctx, value)` gives where `around(probe)(argument)` lowers the probe."""
    answers = []
    fn = around(lambda v: probe_p.bind(v, look=lambda *args: answers.append(question(*args))))
    lower(jax.jit(fn).trace(argument))
    (answer,) = answers
    return answer


def producer(step, argument=A, is_explicit=False):
    def question(ctx, value):
        return jax_internals.producer(value, is_explicit)

    return seen(question, lambda probe: lambda a: probe(step(a)), argument)


def mesh(*kinds):
    shape = (4,) if len(kinds) == 1 else (2, 2)
    return jax.make_mesh(shape, ("d", "e")[: len(kinds)], kinds, devices=jax.devices("cpu"))


def test_a_lowering_sees_the_transpose_that_makes_its_operand():
    found = producer(lambda a: a.transpose(2, 0, 1))
    assert isinstance(found, Transpose) and found.permutation == (2, 0, 1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_lowering_sees_the_cast_that_makes_its_operand(dtype):
    found = producer(lambda a: a.astype(np.float32), A.astype(dtype))
    assert isinstance(found, FloatCast) and found.dtype == dtype


def test_a_lowering_sees_the_conjugate_that_makes_its_operand():
    assert isinstance(producer(jnp.conj, A.astype(np.complex64)), Conjugate)
    assert producer(lambda a: lax.complex(a.real, a.imag), A.astype(np.complex64)) is None


def test_a_lowering_sees_the_shape_before_reshapes():
    def question(ctx, value):
        return jax_internals.before_reshapes(value)[1]

    assert seen(question, lambda probe: lambda a: probe(a.reshape(2, -1).ravel())) == A.shape


def test_the_partitioner_asks_for_one_devices_program():
    def lower(ctx, value):
        rule = jax_partitioner.sharding_rule([[["i"]]], [["i"]], {"i": 8}, [])
        meshes.append(jax_partitioner.partitioned_mesh(ctx)[0])
        return jax_partitioner.partitioned_call(ctx, "sum_of_shards", "key", [value], rule)

    def partition(key, tilings, result):
        asked.append((key, tilings, result))
        shard, names = jax.ShapeDtypeStruct((2,), np.float32), meshes[0].axis_names
        program = jax_partitioner.device_program(
            lambda v: lax.psum(v, names), [shard], meshes[0], "cpu"
        )
        return program, tilings, result

    meshes, asked, sum_p = [], [], Primitive("sum_of_shards")
    sum_p.def_abstract_eval(lambda aval: aval)
    mlir.register_lowering(sum_p, lower)
    jax_partitioner.register_partitioner("sum_of_shards", lambda key: 4, partition)
    x = jax.device_put(np.arange(8, dtype="f4"), jax.NamedSharding(mesh(AxisType.Auto), P("d")))
    assert jax.jit(sum_p.bind)(x).tolist() == [12, 16] * 4
    assert asked == [("key", (((0, 1, 2, 3),),), ((0, 1, 2, 3),))]


def test_an_argument_and_other_steps_have_no_producer():
    assert producer(lambda a: a) is producer(jnp.sin) is None
    assert producer(lambda a: a.astype(np.float32), A.astype(np.int32)) is None


def test_a_transpose_is_seen_through_its_restated_explicit_sharding():
    with jax.set_mesh(mesh(AxisType.Explicit)):
        assert isinstance(producer(jnp.transpose, jax.device_put(A, P("d")), True), Transpose)


def test_a_lowering_knows_how_many_devices_share_it():
    def question(ctx, value):
        return jax_internals.devices_to_split_over(ctx)

    def manual(*names):
        return lambda fn: jax.shard_map(fn, in_specs=P("d"), out_specs=P("d"), axis_names={*names})

    assert seen(question) == 1
    with jax.set_mesh(mesh(AxisType.Auto, AxisType.Auto)):
        a = jax.device_put(A, P("d"))
        assert seen(question, argument=a) == 4
        assert seen(question, manual("d"), a) == 2
        assert seen(question, manual("d", "e"), a) == 1


def test_a_lowering_knows_its_platforms():
    def lower(traced):
        return traced.lower(lowering_platforms=("cuda",))

    assert tuple(seen(lambda ctx, _: jax_internals.platforms(ctx), lower=lower)) == ("cuda",)


def test_a_lowering_knows_whether_it_is_for_export():
    answers = []

    def fn(a):
        return probe_p.bind(a, look=lambda ctx, _: answers.append(jax_internals.is_for_export(ctx)))

    jax.jit(fn).lower(A)
    jax.export.export(jax.jit(fn))(A)
    assert answers == [False, True]


@pytest.mark.parametrize("target", ["device_host", "device", "gpu_stream:1"])
def test_a_lowering_knows_whether_it_is_moved_to_the_host(target):
    found = seen(lambda ctx, _: jax_internals.is_moved_to_host(), computed_on(target))
    assert found == (target == "device_host")


def test_a_transpose_rule_can_add_to_the_running_sum_of_a_loop():
    row_p = Primitive("row")
    row_p.def_abstract_eval(lambda a, i: a.update(shape=a.shape[1:]))
    mlir.register_lowering(row_p, mlir.lower_fun(lambda a, i: a[i], multiple_results=False))
    ad.defjvp(row_p, lambda tangent, a, i: row_p.bind(tangent, i), None)
    jax_internals.register_transpose(
        row_p, lambda cotangent, a, i: [jax_internals.Increment(cotangent, i, 0), None]
    )

    @jax.jit
    @jax.grad
    def gradient(a):
        return jax.lax.map(lambda i: row_p.bind(a, i), jnp.array([2, 0, 2])).sum()

    a = np.ones((4, 5), np.float32)
    assert gradient(a)[:, 0].tolist() == [1, 0, 2, 0]
    assert "f32[4,5] = add" not in str(gradient.trace(a).jaxpr)


def test_checkify_takes_a_rule_for_a_primitive():
    def log(values, index):
        return log_p.bind(values, index)

    log_p = Primitive("log_at")
    log_p.def_impl(lambda values, index: jnp.log(values[index]))
    log_p.def_abstract_eval(lambda values, index: values.update(shape=()))
    jax_internals.checkify_as_dot(log_p, lambda values, index: values[index])
    checked, values = checkify.checkify(log, checkify.all_checks), jnp.array([1.0, -1.0])
    assert checked(values, 0)[0].get() is None
    assert "nan generated by primitive: dot_general" in checked(values, 1)[0].get()
    assert "out-of-bounds" in checked(values, 2)[0].get()


def test_a_lowering_knows_the_line_that_it_comes_from():
    assert __file__ in [file for file, _ in seen(lambda ctx, _: jax_internals.frames(ctx))]


def equation(fn, *args):
    return jax.make_jaxpr(fn)(*args).eqns[-1]


def run(eqn, *args):
    """The equation, which must be well typed."""
    closed = jax_internals.as_jaxpr(eqn)
    check_jaxpr(jax_internals.opened(closed))
    return jax.jit(lambda *args: jax_internals.evaluate(closed, *args))(*args)


def with_a_first_input(body):
    invars = [Var(jax.typeof(A)), *jax_internals.opened(body).invars]
    return jax_internals.with_body(body, invars=invars)


HOLDERS = {
    "jit": jax.jit(lambda a, x: a * x),
    "checkpoint": jax.checkpoint(lambda a, x: a * x, prevent_cse=(True, False)),
    "cond": lambda a, x: lax.switch(1, [lambda: a + x, lambda: a * x]),
    "while_loop": lambda a, x: lax.while_loop(lambda y: y < 2 * a, lambda y: a * y, x),
    "linear solve": lambda a, x: lax.custom_linear_solve(lambda v: v / a, x, lambda _, b: a * b),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_the_bodies_of_control_flow_take_more_operands(name):
    a, x, extra = np.float32(2), np.float32(3), Var(jax.typeof(A))
    traced = jax.make_jaxpr(HOLDERS[name])(a, x)
    *before, eqn = traced.eqns
    regions = [
        jax_internals.Region([extra, *operands], [*map(with_a_first_input, bodies)])
        if bodies
        else jax_internals.Region(operands, [])
        for operands, bodies in jax_internals.regions(eqn)
    ]
    eqns = [*before, jax_internals.with_regions(eqn, regions)]
    changed = jax_internals.with_body(traced, eqns=eqns, invars=[extra, *traced.jaxpr.invars])
    check_jaxpr(jax_internals.opened(changed))
    assert jax.jit(lambda *args: jax_internals.evaluate(changed, *args))(A, a, x) == [6]


def test_a_jit_that_asks_for_a_sharding_has_no_regions():
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    assert jax_internals.regions(equation(jax.jit(jnp.sin, in_shardings=sharding), A)) is None


def test_a_scans_operands_can_be_grouped_anew():
    a, x, steps = np.float32(2), np.float32(3), np.arange(3, dtype=np.float32)
    eqn = equation(lambda a, x, s: lax.scan(lambda c, s: (a * c + s, -s), x, s), a, x, steps)
    consts, carries, stacks = jax_internals.scan_operands(eqn)
    assert (len(consts), len(carries), len(stacks)) == (1, 1, 1)
    body, consts = with_a_first_input(eqn.params["jaxpr"]), [Var(jax.typeof(A)), *consts]
    last, ys = run(
        jax_internals.with_scan_operands(eqn, body, consts, carries, stacks), A, a, x, steps
    )
    assert last == 28 and ys.tolist() == [0, -1, -2]


def test_dead_code_is_removed_through_a_call():
    traced = jax.make_jaxpr(lambda a: jax.jit(lambda b, c: (-b, -c))(jnp.sin(a), jnp.cos(a))[0])(A)
    live = jax_internals.live_equations(jax_internals.opened(traced))
    assert [eqn.primitive.name for eqn in live] == ["sin", "jit"]


def test_a_jaxpr_keeps_64_bits_after_their_context():
    aval = jax.core.ShapedArray((), np.dtype(np.float64))
    assert jax_internals.trace(lambda x: x + 1, aval).out_avals[0].dtype == np.float64


def test_the_body_of_a_shard_map_can_be_traced_again():
    mapped = jax.shard_map(jnp.sin, mesh=mesh(AxisType.Auto), in_specs=P("d"), out_specs=P("d"))
    assert jax_internals.inside(equation(mapped, A), lambda: lax.axis_size("d")) == 4


def doubling():
    double_p = Primitive("double")
    double_p.def_impl(lambda a: a + a)
    double_p.def_abstract_eval(lambda aval: aval)
    return double_p


def test_another_librarys_primitive_is_known_by_its_implementation():
    double_p = doubling()
    assert jax_internals.is_foreign(double_p) and not jax_internals.is_foreign(lax.sin_p)
    (eqn,) = jax_internals.implementation(equation(double_p.bind, A)).eqns
    assert eqn.primitive is lax.add_p


def test_checkify_takes_an_expansion_for_a_primitive():
    double_p = doubling()
    double_p.multiple_results = True
    double_p.def_abstract_eval(lambda aval: [aval])
    jax_internals.checkify_as(double_p, lambda a: [jnp.log(a)])
    assert "log" in checkify.checkify(double_p.bind, checkify.float_checks)(-A)[0].get()


def test_sparsify_takes_an_expansion_for_a_primitive():
    double_p = doubling()
    jax_internals.sparsify_as(double_p, lambda a: 2 * a)
    assert (sparse.sparsify(double_p.bind)(sparse.BCOO.fromdense(A)).todense() == 2).all()


def test_partial_evaluation_takes_an_expansion_for_a_primitive():
    double_p = doubling()
    jax_internals.partial_eval_as(double_p, lambda known, a: 2 * a)
    assert (jax.linear_transpose(double_p.bind, A)(A)[0] == 2).all()


def test_a_transposed_bf16_dot_is_right_where_we_rely_on_it():
    if not jax_internals.MULTIPLIES_BF16_IN_PLACE:
        pytest.skip("this release's bf16 dots are widened")
    a = np.ones((32, 1024), jnp.bfloat16)
    with jax.default_device(jax.devices("cpu")[0]):
        for dtype in (None, np.float32):
            dot = jax.jit(lambda a, b, dtype=dtype: jnp.dot(a, b, preferred_element_type=dtype).T)
            assert (dot(a, np.ones((1024, 200), jnp.bfloat16)) == 1024).all()


def test_a_jit_shows_what_it_donates():
    traced = jax.make_jaxpr(lambda a, b: jax.jit(lax.add, donate_argnums=0)(b, a))(A, A)
    assert jax_internals.donated_inputs(traced) == {1}


def test_a_parameter_can_be_kept_out_of_jaxs_caches():
    class Parameter:
        pass

    jax_internals.cache_weakly(Parameter)
    parameter = Parameter()
    jax.eval_shape(lambda a, look=parameter: probe_p.bind(a, look=look), A)
    parameter = weakref.ref(parameter)
    gc.collect()
    assert parameter() is None


def test_a_lowering_knows_whether_its_program_has_several_devices():
    def several(ctx, value):
        return jax_internals.has_several_devices(ctx)

    def mapped(probe):
        return jax.shard_map(probe, mesh=mesh(AxisType.Auto), in_specs=P("d"), out_specs=P("d"))

    assert not seen(several) and seen(several, mapped)
