"""A real Prometheus that scrapes the local cluster's operator."""

import json
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlencode

from localcluster.machine import TOOLS


class Prometheus:
    def __init__(self, cluster, folder):
        self._cluster, self._port = cluster, cluster.ports["prometheus"]
        scrape = {"job_name": "operator", "static_configs": [{"targets": [f"127.0.0.1:{cluster.ports['metrics']}"]}]}
        (folder / "prometheus.yaml").write_text(
            json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]})
        )
        options = [f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/series"]
        command = [TOOLS / "usr/bin/prometheus", *options, f"--web.listen-address=127.0.0.1:{self._port}"]
        cluster.daemons.start("prometheus", command, lambda: self.query("slurmtune_leader == 1"))

    def close(self):
        self._cluster.daemons.stop("prometheus")

    def query(self, expression):
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=30)) as server:
            server.request("GET", f"/api/v1/query?{urlencode({'query': expression})}")
            if (reply := server.getresponse()).status == 503:
                return []
            answer = json.load(reply)
        assert answer["status"] == "success", answer
        return [float(series["value"][1]) for series in answer["data"]["result"]]
