"""`onnxq export`'s network in C, used as the manual says."""

import json
import re

import numpy as np
import onnx
import pytest

import onnxq
from onnxq import InputError
from onnxq.cli import main
from tests.backends.c.toolchains import (
    SANITIZERS,
    STRICT,
    needs_cc,
    needs_cortex_m,
    on_cortex_m,
    on_host,
    output_of,
)
from tests.backends.integer.forms import (
    FORMS,
    FUNCTIONS_OF_SUMS,
    INEXACT,
    MOBILE,
    digits,
    quantized,
    quantized_demo,
    samples_for,
    weights,
)
from tests.support import normal, run, text_model

SHIFTS = {"scales": "pow2", "quantize_outputs": True}
# Both headers, and an arena at an odd address. It reads inputs and writes outputs until they end.
FILTER = """
#include <stdio.h>
#include <stdlib.h>
#include "{prefix}.h"
#include "{prefix}_run.h"
int main(void) {{
    char *input = malloc({PREFIX}_INPUT_BYTES), *output = malloc({PREFIX}_OUTPUT_BYTES);
    char *arena = malloc({PREFIX}_ARENA_BYTES + 1);
    while (fread(input, {PREFIX}_INPUT_BYTES, 1, stdin)) {{
        {prefix}_run((const {prefix}_input_t *)input, ({prefix}_output_t *)output, arena + 1);
        fwrite(output, {PREFIX}_OUTPUT_BYTES, 1, stdout);
    }}
    free(input), free(output), free(arena);
    return 0;
}}
"""


def macros(folder, prefix="model"):
    lines = re.findall(
        r"#define \w*?_([A-Z]+\d?_[A-Z_]+) (.*)", (folder / f"{prefix}_run.h").read_text()
    )
    return {
        name: json.loads(re.sub(r"\{(.*)\}", r"[\1]", text.strip("()"))) for name, text in lines
    }


def real_outputs(folder, inputs, dtypes, prefix="model"):
    """Quantizes and dequantizes by the header's macros alone. Inputs are uint8."""
    source, program, given = folder.parent / "use.c", folder.parent / "use", macros(folder, prefix)
    source.write_text(FILTER.format(prefix=prefix, PREFIX=prefix.upper()))
    sources = ["-iquote", folder, source, folder / f"{prefix}.c"]
    output_of("cc", *STRICT, *SANITIZERS, *sources, "-o", program)
    fed = np.zeros((len(inputs[0]), given["INPUT_BYTES"]), np.uint8)
    for n, values in enumerate(inputs):
        codes = np.rint(values / given[f"INPUT{n}_SCALE"]) + given[f"INPUT{n}_ZERO_POINT"]
        start, size = given[f"INPUT{n}_OFFSET"], given[f"INPUT{n}_SIZE"]
        fed[:, start : start + size] = codes.clip(0, 255).reshape(len(fed), size)
    got = np.frombuffer(output_of(program, input=fed.tobytes()), np.uint8).reshape(len(fed), -1)
    for n, dtype in enumerate(dtypes):
        start, size = given[f"OUTPUT{n}_OFFSET"], given[f"OUTPUT{n}_SIZE"]
        codes = got[:, start : start + size * np.dtype(dtype).itemsize].copy().view(dtype)
        yield (np.float64(codes) - given[f"OUTPUT{n}_ZERO_POINT"]) * given[f"OUTPUT{n}_SCALES"]


@needs_cc
def test_the_demo_model_in_c_equals_onnxruntime(tmp_path):
    model, samples = quantized_demo(**SHIFTS), digits(8)
    (got,) = real_outputs(onnxq.export(model, tmp_path / "c").output, [samples["image"]], ["uint8"])
    # On aarch64, onnxruntime's Add rounds some values the other way.
    step = macros(tmp_path / "c")["OUTPUT0_SCALE"]
    np.testing.assert_allclose(got, run(model, samples)[0], atol=step, rtol=0)
    assert len(np.unique(got)) > 20


@needs_cc
def test_several_inputs_and_outputs_with_any_names(tmp_path):
    prefix = "Step0_"
    source = text_model(
        """two (float[N, 3, 5] a, float[N, 7] b) => (float[N, 3, 5] y, float[N, 2] z) {
        y = Conv(a, w1)  f = Flatten(y)  j = Concat <axis = 1> (f, b)
        z = Gemm <transB = 1> (j, w2) }""",
        **weights(w1=(3, 3, 1), w2=(2, 22)),
    )
    source.graph.node[0].name, source.graph.node[-1].name = "*/ #error {{ x }} 名前\\", "run"
    samples = {"a": normal(8, 3, 5), "b": normal(8, 7)}
    model = onnxq.quantize(source, samples, scales="pow2", effort="fast", force=True).model
    exported = onnxq.export(model, tmp_path / "c", prefix=prefix)
    layers = {layer["name"]: layer for layer in exported.manifest["layers"]}
    dtypes = [layers[output["layer"]]["dtype"] for output in exported.manifest["outputs"]]
    assert dtypes == ["uint8", "int32"]
    got = real_outputs(exported.output, list(samples.values()), dtypes, prefix)
    for ours, theirs in zip(got, run(model, samples), strict=True):
        np.testing.assert_array_equal(ours, theirs.reshape(8, -1))


@needs_cc
@pytest.mark.parametrize(
    ("model", "options"),
    [
        *((FORMS[name], {}) for name in ("joins", "moves", "transposed", "sequence")),
        (FORMS["residual"], {"weight_bits": 3, "activation_bits": 4, "bias_bits": 8}),
        (FUNCTIONS_OF_SUMS["pooled"], {}),
        (INEXACT, {"integer_io": True}),
        (MOBILE, {"target": "int8-symmetric"}),
    ],
)
def test_the_test_program_passes(model, options, tmp_path):
    done = on_host(onnxq.export(quantized(model, **options), tmp_path, samples_for(model)).output)
    assert (done.returncode, done.stdout[:14]) == (0, b"Passed: 2 of 2")


@needs_cc
def test_the_test_program_fails_with_a_wrong_network(tmp_path):
    source = onnxq.export(quantized_demo(**SHIFTS), tmp_path, digits(2)).output / "model.c"
    source.write_text(source.read_text().replace("+ 1 + 2 * zero", "+ 2 * zero"))
    done = on_host(tmp_path)
    assert (done.returncode, done.stdout[:6]) == (1, b"FAILED")


@needs_cortex_m
def test_the_demo_model_on_a_cortex_m4_is_fast_and_small(tmp_path):
    exported = onnxq.export(quantized_demo(**SHIFTS), tmp_path / "c", digits(2))
    counts, needs = on_cortex_m(exported.output, tmp_path), exported.footprint
    assert counts.wrong == 0 and counts.stack < 512
    assert needs.macs / 2 < counts.instructions < 2.5 * needs.macs
    assert needs.flash_bytes < counts.flash < needs.flash_bytes + 14_000


def test_the_command_prints_flash_ram_and_macs(tmp_path, capsys):
    source = text_model(
        """block (float[N, 4, 32, 32] x) => (float[N, 32, 1, 1] y) {
        a = Conv(x, w1)  b = Conv <pads = [1, 1, 1, 1]> (a, w2)  r = Relu(b)
        c = Conv <pads = [1, 1, 1, 1]> (r, w3)  s = Add(a, c)  y = GlobalAveragePool(s) }""",
        **weights(w1=(32, 4, 1, 1), w2=(32, 32, 3, 3), w3=(32, 32, 3, 3)),
    )
    onnx.save(quantized(source, weight_bits=3, quantize_outputs=True), tmp_path / "q.onnx")
    command = ["export", str(tmp_path / "q.onnx"), "-o", str(tmp_path / "c")]
    count, tensor = 32 * 4 + 2 * 32 * 32 * 9, 32 * 32 * 32
    assert main(command) == 0
    assert re.search(rf"Flash: .*\nRAM: .*\nMACs: {1024 * count:,} ", capsys.readouterr().out)
    assert main([*command, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert 3 * count / 8 < printed["flash_bytes"] < 3 * count / 8 + 96 * 12
    # The Add needs no third tensor.
    assert (
        2 * tensor < printed["arena_bytes"] == macros(tmp_path / "c")["ARENA_BYTES"] < 2.2 * tensor
    )


def test_names_stay_when_a_model_is_quantized_again(tmp_path):
    def names(**options):
        exported = onnxq.export(quantized(FORMS["joins"], **options), tmp_path)
        return [layer["name"] for layer in exported.manifest["layers"]], list(macros(tmp_path))

    assert names() == names(weight_bits=5)


@needs_cc
def test_the_header_has_the_prefix_as_given_and_the_outputs_names(tmp_path):
    model = quantized(FORMS["residual"], **SHIFTS)
    model.graph.output[0].name = model.graph.node[-1].output[0] = "y */ 名"
    onnxq.export(model, tmp_path / "c", prefix="net")
    assert ', "y \\u002a/ \\u540d": ' in (tmp_path / "c/net_run.h").read_text()
    (tmp_path / "main.c").write_text(FILTER.format(prefix="net", PREFIX="net"))
    output_of("cc", *STRICT, "-fsyntax-only", "-I", tmp_path / "c", tmp_path / "main.c")


def test_a_users_own_c_file_is_not_replaced(tmp_path):
    model = quantized_demo(**SHIFTS)
    onnxq.export(model, tmp_path, digits(1))
    onnxq.export(model, tmp_path, prefix="other")
    assert [file.name for file in tmp_path.glob("*.c")] == ["other.c"]
    (tmp_path / "other.c").write_text("/* mine */")
    with pytest.raises(InputError, match=r"holds other\.c"):
        onnxq.export(model, tmp_path)
