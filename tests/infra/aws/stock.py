"""What moto lacks of a node group: its Auto Scaling group's launches, and the Kubernetes nodes that they become."""

import json
import threading
import uuid
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from moto.autoscaling.responses import AutoScalingResponse
from moto.core.responses import ActionResult, EmptyResult

SHORTAGE = (
    "Could not launch On-Demand Instances. InsufficientInstanceCapacity - We currently do not have sufficient "
    "p6-b200.48xlarge capacity in the Availability Zone you requested ({zone}). Launching EC2 instance failed."
)


class Stock:
    """Each look at the group's activities is one attempt to launch a node that the pool lacks."""

    def __init__(self, cloud, patch):
        self.refusals, self.message = 0, SHORTAGE
        """How many more attempts fail, and how."""
        self.available = 100
        self.system_refusal = None
        """Why the system node does not start. The fields above are about the GPU nodes."""
        self.gpus = "8"
        """What the device plugin reports for a node."""
        self.api_errors = []
        """The statuses with which Kubernetes answers its next requests."""
        self.activities, self.resized = [], []
        self._cloud = cloud
        patch.setattr(AutoScalingResponse, "describe_scaling_activities", lambda call: self._attempt(call))
        patch.setattr(AutoScalingResponse, "update_auto_scaling_group", lambda call: self._resize(call))
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), self._handler())
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def connection(self):
        cluster = {"name": "c", "cluster": {"server": f"http://127.0.0.1:{self.server.server_port}"}}
        context = {"name": "c", "context": {"cluster": "c", "user": "u"}}
        kubeconfig = {"clusters": [cluster], "contexts": [context], "users": [{"name": "u", "user": {"token": "t"}}]}
        return {"namespace": "default", "kubeconfig": json.dumps({**kubeconfig, "current-context": "c"})}

    def running(self, pool=None):
        filters = [{"Name": "instance-state-name", "Values": ["running"]}]
        filters += [{"Name": "tag:eks:nodegroup-name", "Values": [pool]}] if pool else []
        found = self._cloud["ec2"].describe_instances(Filters=filters)["Reservations"]
        return [instance for each in found for instance in each["Instances"]]

    def _attempt(self, call):
        pools = self._cloud.backend("eks").clusters["dynorig-b200"].nodegroups
        [pool] = [
            name
            for name, each in pools.items()
            if {"name": call._get_param("AutoScalingGroupName")} in each.resources["autoScalingGroups"]
        ]
        if len(self.running(pool)) < self._cloud.pool_size(pool=pool):
            if pool == "system" and self.system_refusal:
                self._refuse(self.system_refusal)
            elif pool == "system":
                self._cloud.node("m7i.8xlarge", pool=pool)
            elif self.refusals or not self.available:
                self.refusals = max(0, self.refusals - 1)
                self._refuse(self.message.format(zone=f"us-east-2{'abc'[len(self.activities) % 3]}"))
            else:
                self.available -= 1
                self._cloud.node(Placement={"AvailabilityZone": "us-east-2c"})
        return ActionResult({"Activities": self.activities})

    def _refuse(self, message):
        failed = {"StatusCode": "Failed", "StatusMessage": message}
        self.activities.insert(0, {"ActivityId": uuid.uuid4().hex, "StartTime": datetime.now(UTC), **failed})

    def _resize(self, call):
        self.resized.append((int(call._get_param("DesiredCapacity")), len(self.running())))
        return EmptyResult()

    def _handler(self):
        stock = self

        class Kubernetes(BaseHTTPRequestHandler):
            def do_GET(self):
                status = {
                    "conditions": [{"type": "Ready", "status": "True"}],
                    "allocatable": {"nvidia.com/gpu": stock.gpus},
                }
                nodes = [
                    {
                        "metadata": {},
                        "spec": {"providerID": f"aws:///us-east-2c/{each['InstanceId']}"},
                        "status": status,
                    }
                    for each in stock.running()
                ]
                self.send_response(stock.api_errors.pop(0) if stock.api_errors else 200)
                self.end_headers()
                self.wfile.write(json.dumps({"items": nodes}).encode())

            def log_message(self, *_):
                pass

        return Kubernetes
