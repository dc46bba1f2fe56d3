import popdist
from xljax_launcher.instances import Instance


def answers():
    return (
        popdist.isPopdistEnvSet(),
        popdist.getInstanceIndex(),
        popdist.getNumInstances(),
        popdist.getNumLocalReplicas(),
        popdist.getNumTotalReplicas(),
        popdist.getReplicaIndexOffset(),
    )


def test_a_script_without_the_launcher_is_the_only_instance():
    popdist.init()
    assert answers() == (False, 0, 1, 1, 1, 0)


def test_an_instance_knows_its_share_of_the_replicas(monkeypatch):
    for name, value in Instance(number=2, total=3, replicas=4).environment().items():
        monkeypatch.setenv(name, value)
    assert answers() == (True, 2, 3, 4, 12, 8)
