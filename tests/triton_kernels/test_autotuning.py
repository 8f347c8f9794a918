"""A GPU may pick any configuration, so each is checked."""

import pytest
import torch
import triton
import triton.language as tl

import refcheck
from tests.support import finding, kinds
from tests.triton_kernels.case import normal


@triton.jit
def add_to(x, y, n, B: tl.constexpr):
    """Right only if one block holds all, and there is no more than the padding to 64."""
    i = tl.arange(0, B)
    tl.atomic_add(y + i, tl.load(x + i, (i < n) | (i >= 64), 0.0), i < n)


def tuned(*blocks, **options):
    options = options or {"reset_to_zero": ["y"]}
    return triton.autotune([triton.Config({"B": b}) for b in blocks], ["n"], **options)(add_to)


def copying(kernel):
    def copy(x):
        kernel[(1,)](x, y := torch.zeros_like(x), len(x))
        return y

    return copy


def check(kernel, device="cpu"):
    return refcheck.check(copying(kernel), torch.clone, (normal(30).to(device),), device=device)


def test_right_configurations_pass(device):
    report = check(tuned(32, 64), device)
    assert report and not report.warnings, report


@pytest.mark.parametrize(("block", "kind"), [(16, "mismatch"), (128, "out-of-bounds-read")])
def test_the_finding_names_the_one_wrong_configuration(block, kind):
    assert f"add_to with B={block}," in finding(check(tuned(32, 64, block)), kind).message


def test_a_pruned_configuration_is_left_out():
    prune = {"early_config_prune": lambda configs, named, **_: configs[1:]}
    assert check(tuned(16, 32, 64, reset_to_zero=["y"], prune_configs_by=prune))


def test_tuning_adds_to_an_output_that_is_not_reset():
    report = check(tuned(32, 64, restore_value=[]))
    assert "mismatch" in kinds(report) and "reset_to_zero" in str(report)


@triton.jit
def split_copy(x, y, n, SPLIT: tl.constexpr):
    i = tl.arange(0, 32)
    if SPLIT:
        tl.atomic_add(y + i, tl.load(x + i, i < n), i < n)
    else:
        tl.store(y + i, tl.load(x + i, i < n), i < n)


@pytest.mark.parametrize("reset", [["y"], None])
def test_a_later_configuration_that_adds_needs_its_output_reset(reset):
    configs = [triton.Config({"SPLIT": split}) for split in (False, True)]
    report = check(triton.autotune(configs, ["n"], reset_to_zero=reset)(split_copy))
    assert report if reset else not report and "reset_to_zero" in str(report), report


def test_simulate_tries_each_configuration():
    with pytest.raises(refcheck.ValidationError, match="B=128"), refcheck.simulate():
        copying(tuned(32, 128))(normal(30).cuda())


def test_the_users_autotuner_remembers_no_choice():
    assert check(kernel := tuned(32, 64))
    assert not kernel.cache
