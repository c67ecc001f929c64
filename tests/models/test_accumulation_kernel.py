import pytest
import torch

from forge.models.accumulation_kernel import accumulated

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def test_gradients_of_any_layout_add_up_exactly_as_in_float32(dtype):
    torch.manual_seed(0)
    first, second, third = torch.randn(3, 67, 67, device=DEVICE).to(dtype)
    total = accumulated(None, first.T)
    assert accumulated(total, second) is total
    assert torch.equal(accumulated(total.T, third), (first.T.float() + second).T + third)
