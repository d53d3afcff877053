from gpunode.health.judge import blinded, judge
from gpunode.model import Driver, DriverState, Gpu, Inventory, Problem, Readings, Severity

A = Gpu("a", 0, "0000:01:00.0", memory_bytes=8, readings=Readings(temperature_celsius=40))
B = Gpu("b", 1, "0000:02:00.0")
BROKEN = Problem("driver.failed", Severity.FAULT, "seen", "fix")


def seeing(*gpus):
    return Inventory("v", "v/gpu", Driver(DriverState.READY, "1.0"), gpus=gpus)


def test_a_gpu_that_vanishes_stays_listed_as_faulty_without_readings():
    gone, other = judge(seeing(A, B), seeing(B)).gpus
    assert (gone.id, gone.fault.id, gone.readings) == ("a", "gpu.missing", Readings())
    assert other.healthy


def test_it_is_healthy_again_once_it_is_seen():
    assert judge(judge(seeing(A, B), seeing(B)), seeing(A, B)).gpus == (A, B)


def test_a_new_gpu_in_the_same_slot_replaces_the_old_one():
    spare = Gpu("spare", 0, A.pci_address)
    assert judge(seeing(A, B), seeing(spare, B)).gpus == (spare, B)


def test_what_is_not_watched_is_not_advertised_and_the_version_is_kept():
    verdict = judge(seeing(A, B), blinded(seeing(A, B), BROKEN))
    assert [gpu.fault for gpu in verdict.gpus] == [BROKEN, BROKEN]
    assert verdict.driver == Driver(DriverState.FAILED, "1.0")


def test_gpus_are_not_called_missing_while_the_driver_starts_again():
    assert judge(seeing(A), Inventory("v", "v/gpu")).gpus[0].fault.id == "gpu.unwatched"


def test_the_memory_size_outlasts_a_failed_reading():
    assert judge(seeing(A), seeing(Gpu("a", 0, fault=BROKEN))).gpus[0].memory_bytes == 8
