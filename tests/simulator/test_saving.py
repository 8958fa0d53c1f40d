"""Files written on the simulated GPU are files written on CUDA."""

import pytest
import torch

import gpukit


@pytest.mark.parametrize("zipped", [True, False])
def test_stock_pytorch_sees_the_file_as_saved_on_cuda(tmp_path, zipped):
    path = tmp_path / "model.pt"
    with gpukit.simulate(gpus=2):
        tensors = {"a": torch.ones(2, device="cuda:1"), "b": torch.ones(2)}
        torch.save(tensors, path, _use_new_zipfile_serialization=zipped)
    assert b"gpukit" not in path.read_bytes()
    with pytest.raises(RuntimeError, match="Attempting to deserialize object on a CUDA device"):
        torch.load(path, weights_only=zipped)
    places = []
    loaded = torch.load(path, map_location=lambda storage, place: places.append(place) or storage, weights_only=zipped)
    assert places == ["cuda:1", "cpu"] and loaded["a"].tolist() == [1, 1]


def test_the_cuda_build_and_the_simulator_read_each_others_files(on_cuda_build, tmp_path):
    ours, theirs = str(tmp_path / "simulated.pt"), str(tmp_path / "cuda.pt")
    with gpukit.simulate():
        torch.save(torch.tensor([1.0, 2.0], device="cuda"), ours)
    code = f"import torch; t = torch.load({ours!r}); print(t.device, t.tolist()); "
    code += f"torch.save([t, torch.cuda.get_rng_state()], {theirs!r})"
    assert on_cuda_build("-c", code) == "cuda:0 [1.0, 2.0]\n"
    with gpukit.simulate():
        tensor, random_state = torch.load(theirs)
        torch.cuda.set_rng_state(random_state)
        assert tensor.is_cuda and tensor.tolist() == [1, 2]


def test_mapped_files_load_onto_the_gpu(gpu, tmp_path):
    torch.save(torch.ones(2, device=gpu), tmp_path / "t.pt")
    assert torch.load(tmp_path / "t.pt", mmap=True).device == gpu


def test_a_run_resumes_with_the_same_random_numbers(tmp_path):
    with gpukit.simulate():
        torch.rand(3, device="cuda")
        torch.save(torch.cuda.get_rng_state_all(), tmp_path / "state.pt")
        expected = torch.nn.functional.dropout(torch.rand(9, device="cuda")).tolist()
    with gpukit.simulate():
        torch.cuda.init()
        torch.cuda.set_rng_state_all(torch.load(tmp_path / "state.pt"))
        assert torch.nn.functional.dropout(torch.rand(9, device="cuda")).tolist() == expected
