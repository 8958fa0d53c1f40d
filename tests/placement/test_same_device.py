import pickle

import pytest
import torch
from torch import nn

from gpukit import DeviceMismatchError, assert_same_device


def report_for(**named):
    with pytest.raises(DeviceMismatchError) as caught:
        assert_same_device(**named)
    return caught.value.report


def test_a_healthy_training_setup_passes(gpu):
    net = nn.Linear(2, 1).to(gpu)
    adam = torch.optim.Adam(net.parameters())
    batch = torch.ones(2, device=gpu)
    net(batch).backward()
    adam.step()
    assert adam.state[net.weight]["step"].device.type == "cpu"
    assert assert_same_device(net, adam, batch, torch.tensor(2.0), "text", None) is None


def test_it_names_the_whole_that_is_misplaced(gpu):
    report = report_for(net=nn.Linear(50, 50), images=torch.ones(2, device=gpu))
    assert report.message == "Device mismatch: `net` is on cpu, but `images` is on cuda:0."
    assert [(c.name, c.device, c.expected) for c in report.culprits] == [("net", "cpu", "cuda:0")]
    assert report.site.source.strip() == "assert_same_device(**named)"


def test_it_names_the_part_that_to_missed(gpu):
    net = nn.Linear(2, 2)
    net.extra = [nn.Linear(2, 2)]
    report = report_for(net=net.to(gpu))
    assert report.culprits[0].name == "net.extra"
    assert "ModuleList" in report.fix.description


def test_the_gpu_that_holds_less_is_the_odd_one_and_its_scalars_count(gpu):
    report = report_for(scale=torch.tensor(1.0, device=gpu), net=nn.Linear(9, 9).to("cuda:1"))
    assert (report.culprits[0].name, report.culprits[0].expected) == ("scale", "cuda:1")


def test_a_stale_capture_is_not_told_to_move(gpu):
    net = nn.Linear(2, 2)
    report = report_for(loss=lambda x: net(x), images=torch.ones(2, device=gpu))
    assert "`loss` should still use `net`" in report.fix.description


def test_the_error_is_a_runtime_error_that_crosses_processes():
    with pytest.raises(RuntimeError, match="`b` is on meta") as caught:
        assert_same_device(a=torch.ones(1), b=torch.ones(1, device="meta"))
    assert pickle.loads(pickle.dumps(caught.value)).report == caught.value.report


def test_it_warns_when_it_could_not_look():
    with pytest.warns(UserWarning, match="is an iterator"):
        assert_same_device(nn.Linear(1, 1).parameters())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_what_pytorch_itself_keeps_on_the_cpu_is_no_mismatch(gpu):
    packed = nn.utils.rnn.pack_sequence([torch.ones(2, 1, device=gpu)])
    normed = [norm(nn.Linear(2, 2)).to(gpu) for norm in (nn.utils.spectral_norm, nn.utils.weight_norm)]
    assert packed.batch_sizes.device == normed[0].weight.device == torch.device("cpu")
    assert assert_same_device(packed, normed) is None


def test_a_device_is_refused_rather_than_ignored():
    with pytest.raises(TypeError, match="compares objects, not devices"):
        assert_same_device(torch.ones(1), torch.device("meta"))
