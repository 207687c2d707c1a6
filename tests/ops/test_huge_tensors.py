"""More than 2^32 elements in one tensor: the right values at the far end.

Inputs are zero but for their last rows, so an index that wraps at 2^31 or 2^32 reads the wrong values, or
leaves the poison at the end of an output.
"""

import pytest
import torch

from support import blocks, fp8, heads, references, softmax
from support.bounds import U, assert_same_bits, assert_within, rounded
from support.c_api import (
    CURRENT,
    DELAYED,
    MXFP8,
    Api,
    DropoutOptions,
    Operand,
    Output,
    Quantizer,
    RopeOptions,
    SoftmaxOptions,
    invoke,
    stream_of,
)
from support.layouts import POISON, normal

pytestmark = pytest.mark.huge

BF16 = torch.bfloat16
COLS = 4096
TAIL = 130  # The rows that lie wholly past element 2^32.
ROWS = 2**32 // COLS + TAIL


@pytest.fixture
def room():
    """The tests hold at most three BF16 matrices at once."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 25 << 30:
        pytest.skip("needs 25 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


def ending_in(tail):
    whole = torch.zeros(ROWS, *tail.shape[1:], dtype=tail.dtype, device="cuda")
    whole[-TAIL:] = tail.cuda()
    return whole


def poisoned(*shape, dtype=BF16):
    size = *shape[:-1], shape[-1] * dtype.itemsize
    return torch.full(size, POISON, dtype=torch.uint8, device="cuda").view(dtype)


def call(name, *arguments):
    invoke(name, *arguments, stream_of("cuda"))


def check_tail(y, producer):
    tail = y[-TAIL:].cpu().reshape(producer.exact.shape)
    assert_within(tail, producer.exact, rounded(producer.exact, producer.error, BF16))


def to_cpu(codes):
    return codes.view(torch.uint8).cpu().view(codes.dtype)


@pytest.mark.gpu
@pytest.mark.usefixtures("room")
@pytest.mark.parametrize("cols", [COLS, COLS + 1])
def test_quantize(cols):
    tail = normal(TAIL, cols, dtype=BF16)
    rowwise, columnwise = poisoned(ROWS, cols, dtype=fp8.E4M3), poisoned(cols, ROWS, dtype=fp8.E4M3)
    scale, sums = poisoned(1, dtype=torch.float32), poisoned(cols, dtype=torch.float32)
    quantizer = Quantizer(scaling=CURRENT)
    output = Output(quantizer=quantizer, rowwise=rowwise, columnwise=columnwise, scale=scale, column_sums=sums)

    call("quantize", ending_in(tail), output)

    assert scale.item() == fp8.current_scale(fp8.amax_of(tail), fp8.E4M3)
    expected = fp8.encode(tail, scale.item(), fp8.E4M3)
    assert_same_bits(to_cpu(rowwise[-TAIL:]), expected, "rowwise")
    assert_same_bits(to_cpu(columnwise[:, -TAIL:]), expected.T, "columnwise")
    assert_within(sums, tail.double().sum(0), TAIL * U * tail.double().abs().sum(0), "the column sums")


@pytest.mark.gpu
@pytest.mark.usefixtures("room")
def test_quantize_in_blocks_and_back():
    tail, length = blocks.uneven(TAIL, COLS), ROWS + -ROWS % 16
    rowwise, columnwise = poisoned(ROWS, COLS, dtype=fp8.E4M3), poisoned(COLS, length, dtype=fp8.E4M3)
    scales = poisoned(ROWS, COLS // 32, dtype=torch.uint8), poisoned(COLS, -(-ROWS // 32), dtype=torch.uint8)
    both = {"rowwise": rowwise, "columnwise": columnwise, "rowwise_scale_inv": scales[0]}
    x = ending_in(tail)

    call("quantize", x, Output(quantizer=Quantizer(scaling=MXFP8), padded=1, columnwise_scale_inv=scales[1], **both))
    call("dequantize", Operand(data=rowwise, scale_inv=scales[0], scaling=MXFP8), x)

    rows = blocks.Codes(blocks.MX, to_cpu(rowwise[-TAIL:]), scales[0][-TAIL:].cpu())
    columns = blocks.Codes(blocks.MX, to_cpu(columnwise[:, ROWS - TAIL :]), scales[1][:, (ROWS - TAIL) // 32 :].cpu())
    blocks.assert_quantizes(tail, rows, columns)
    assert torch.equal(x[-TAIL:].cpu().double(), rows.values())


@pytest.mark.gpu
@pytest.mark.usefixtures("room")
def test_a_strided_copy():
    tail, y = normal(TAIL, COLS, dtype=BF16), poisoned(COLS, ROWS).T
    call("quantize", ending_in(tail), Output(plain=y))
    assert_same_bits(y[-TAIL:], tail)


@pytest.mark.gpu
@pytest.mark.usefixtures("room")
def test_activation():
    tail, grad_tail = normal(TAIL, COLS, dtype=BF16), normal(TAIL, COLS // 2, dtype=BF16)
    x, y = ending_in(tail), poisoned(ROWS, COLS)
    call("activate", x, references.ACTIVATIONS.index("gelu"), None, Output(plain=y))
    check_tail(y, references.activation("gelu", tail))
    call(
        "activate_backward",
        ending_in(grad_tail),
        x,
        references.ACTIVATIONS.index("swiglu"),
        None,
        Output(plain=y),
    )
    check_tail(y, references.activation("swiglu", tail, grad_tail))


@pytest.mark.gpu
@pytest.mark.usefixtures("room")
def test_norm():
    norm = references.Norm(True, normal(TAIL, COLS, dtype=BF16), normal(COLS, dtype=BF16))
    x, gamma, y = ending_in(norm.x), norm.gamma.cuda(), poisoned(ROWS, COLS)
    call("rms_norm", x, gamma, norm.epsilon, None, Output(plain=y), None)
    check_tail(y, norm.forward())

    grad_tail, grad_gamma = normal(TAIL, COLS, dtype=BF16), poisoned(COLS)
    inverse_deviation = ending_in(norm.inverse_deviation.float().flatten())
    call("rms_norm_backward", ending_in(grad_tail), None, x, gamma, inverse_deviation, None, y, grad_gamma)
    for ours, (exact, error) in zip([y[-TAIL:], grad_gamma], norm.gradients(grad_tail), strict=False):
        assert_within(ours, exact, rounded(exact, error, BF16))


@pytest.mark.gpu
@pytest.mark.usefixtures("room")
def test_rope():
    tail, angles = normal(TAIL, 1, 32, 128, dtype=BF16), normal(TAIL, 128)
    y = poisoned(ROWS, 1, 32, 128)
    call("rope", ending_in(tail), ending_in(angles), RopeOptions(sequence_first=1), Output(plain=y))
    check_tail(y, references.rope(tail, angles, sequence_first=1))


@pytest.mark.gpu
@pytest.mark.usefixtures("room")
def test_qk_norm():
    case = heads.QkNorm("rms", normal(TAIL, 1, 32, 128, dtype=BF16), rope={"kv_heads": 4, "grouped": 1})
    grad_tail = normal(TAIL, 1, 32, 128, dtype=BF16)
    api = Api("cuda")
    case.check(api)
    near_y, (near_grad, _) = case.forward(api), case.backward(api, grad_tail)

    case.parameters = {name: value.cuda() for name, value in case.parameters.items()}
    x, y = ending_in(case.x), poisoned(ROWS, 1, 32, 128)
    call("qk_norm", x, None, case.epsilon, case.options(), y)
    assert_same_bits(y[-TAIL:], near_y)
    call("qk_norm_backward", ending_in(grad_tail), x, None, case.epsilon, case.options(), y, None)
    assert_same_bits(y[-TAIL:], near_grad)


@pytest.mark.gpu
@pytest.mark.usefixtures("room")
@pytest.mark.parametrize("keys", [COLS, 2], ids=["elements", "rows"])
def test_softmax(keys):
    shape = -1, 2, max(COLS // 2 // keys, 1), keys
    tail, grad_tail = (normal(TAIL, COLS, dtype=BF16) for _ in range(2))
    mask = torch.rand(shape[1:]) < 0.3
    x, y, options = ending_in(tail).view(shape), poisoned(ROWS, COLS), SoftmaxOptions(mask=mask.cuda().byte())
    call("softmax", x, 0.5, options, y.view(shape), None)
    softmax.assert_is_softmax(y[-TAIL:].view(shape), tail.view(shape), 0.5, mask=mask)
    call("softmax_backward", ending_in(grad_tail).view(shape), y.view(shape), None, 0.5, options, x, None)
    softmax.assert_is_gradient(x.view(y.shape)[-TAIL:].view(shape), y[-TAIL:].view(shape), grad_tail.view(shape), 0.5)


@pytest.mark.gpu
@pytest.mark.usefixtures("room")
def test_dropout():
    tail, bias = normal(TAIL, COLS, dtype=BF16), normal(COLS, dtype=BF16)
    x, y = ending_in(tail), poisoned(ROWS, COLS)
    options = DropoutOptions(probability=0.25, random_state=torch.tensor([5, 6], device="cuda"))
    call("bias_dropout_add", x, bias.cuda(), x, options, Output(plain=y))
    check_tail(y, references.dropout(tail, bias, tail, 0.25, seed=5, offset=6, first_row=ROWS - TAIL))


def test_rows_that_lie_2_to_the_32_elements_apart_on_the_cpu():
    # Pages that are never touched take no memory.
    def far_apart(dtype, rows, cols):
        return torch.empty(rows, 2**32 // (rows - 2), dtype=dtype)[:, :cols]

    x = far_apart(BF16, 136, 130).copy_(normal(136, 130))
    rowwise, columnwise = far_apart(fp8.E4M3, 136, 130), far_apart(fp8.E4M3, 130, 136)
    quantizer = Quantizer(scaling=DELAYED, scale=torch.tensor(50.0))
    invoke("quantize", x, Output(quantizer=quantizer, rowwise=rowwise, columnwise=columnwise), None)
    assert_same_bits(rowwise, fp8.encode(x, 50, fp8.E4M3), "rowwise")
    assert_same_bits(columnwise, fp8.encode(x, 50, fp8.E4M3).T, "columnwise")
