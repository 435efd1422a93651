"""`make image`: starts the built image as the chart's Pod, on a Kubernetes of its own, until it takes the Lease."""

from localcluster import images, machine
from localcluster.cluster import Cluster
from localcluster.daemons import wait_until


def try_image(name):
    with machine.exclusively():
        machine.install_kubernetes()
    Cluster("image").destroy()
    cluster = Cluster("image")
    with images.from_buildah(name) as image:
        try:
            cluster.kubernetes.start()
            cluster.kubernetes.install_chart({"profile": {"create": False}})
            cluster.pods["operator"].start(image)
            wait_until(cluster.leader, what=f"the Lease; see {cluster.daemons.log('operator')}")
        finally:
            cluster.down()
    print(f"{name} started as its Pod would, answered its probes and took the Lease.")
