"""The command line and config file of each Kubernetes daemon."""

import json
from pathlib import Path

from dynorig.sandbox.cluster import Object
from dynorig.sandbox.node.credentials import AUTHORITY, CERTIFICATE, KEY, KUBECONFIG, SIGNING_KEY, TOKENS
from dynorig.sandbox.node.machine import SOCKET
from dynorig.sandbox.settings import API_PORT, NODE_IP, NODE_NAME, POD_NETWORK, SERVICE_NETWORK, STATE

_CLIENT = [f"--kubeconfig={KUBECONFIG}", "--secure-port=0", "--leader-elect=false"]
_CONTROLLERS = (
    "clusterrole-aggregation,cronjob,daemonset,deployment,endpoint,endpointslice,garbagecollector,job,namespace,"
    "persistentvolume-binder,podgc,pv-protection,pvc-protection,replicaset,resourcequota,root-ca-cert-publisher,"
    "resourceclaim-controller,serviceaccount,statefulset,taint-eviction-controller,ttl-after-finished"
)


def etcd() -> list[str]:
    # With no peers, the election is only a wait.
    return ["etcd", "--data-dir=etcd", "--logger=zap", "--heartbeat-interval=50", "--election-timeout=250"]


def api_server() -> list[str]:
    return [
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        f"--advertise-address={NODE_IP}",
        f"--secure-port={API_PORT}",
        f"--service-cluster-ip-range={SERVICE_NETWORK}",
        f"--tls-cert-file={CERTIFICATE}",
        f"--tls-private-key-file={KEY}",
        "--anonymous-auth=false",
        f"--token-auth-file={TOKENS}",
        "--authorization-mode=RBAC",
        f"--service-account-key-file={SIGNING_KEY}",
        f"--service-account-signing-key-file={SIGNING_KEY}",
        "--service-account-issuer=https://kubernetes.default.svc",
        f"--kubelet-certificate-authority={AUTHORITY}",
        f"--kubelet-client-certificate={CERTIFICATE}",
        f"--kubelet-client-key={KEY}",
        "--kubelet-preferred-address-types=InternalIP",
        # The node lifecycle controller is off, so nothing would remove a new node's taint.
        "--disable-admission-plugins=TaintNodesByCondition",
        "--enable-priority-and-fairness=false",
        "--profiling=false",
    ]


def controller_manager() -> list[str]:
    return [
        "kube-controller-manager",
        *_CLIENT,
        f"--controllers={_CONTROLLERS}",
        f"--root-ca-file={AUTHORITY}",
        "--feature-gates=WatchListClient=false",  # It needs a newer etcd.
        "--kube-api-qps=500",
        "--kube-api-burst=500",
    ]


def scheduler(nodes: int) -> list[str]:
    # One node that stands for several cannot keep pods apart, so there the rules between pods are ignored.
    ignored = [{"name": "InterPodAffinity"}, {"name": "PodTopologySpread"}] if nodes > 1 else []
    config = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": str(KUBECONFIG)},
        "profiles": [{"plugins": {"multiPoint": {"disabled": ignored}}}],
    }
    # A pod that is rejected just as its PVC is bound can miss that event. By default it would then wait five minutes.
    retry = "--pod-max-in-unschedulable-pods-duration=5s"
    return ["kube-scheduler", *_CLIENT, f"--config={_written('scheduler.json', config)}", retry]


def kubelet() -> list[str]:
    config = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {
            "anonymous": {"enabled": False},
            "webhook": {"enabled": False},
            "x509": {"clientCAFile": str(AUTHORITY)},
        },
        "authorization": {"mode": "AlwaysAllow"},
        "tlsCertFile": str(CERTIFICATE),
        "tlsPrivateKeyFile": str(KEY),
        "healthzPort": 0,
        "containerRuntimeEndpoint": f"unix://{SOCKET}",
        "featureGates": {"KubeletInUserNamespace": True},
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "localStorageCapacityIsolation": False,
        "imageGCHighThresholdPercent": 100,
        # The node's size is made up, so the host's memory and disk use must not evict pods.
        "evictionHard": {"memory.available": "0%"},
        "clusterDNS": [NODE_IP],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "volumePluginDir": str(STATE / "volume-plugins"),
    }
    return [
        "kubelet",
        f"--config={_written('kubelet.json', config)}",
        f"--kubeconfig={KUBECONFIG}",
        f"--hostname-override={NODE_NAME}",
        f"--node-ip={NODE_IP}",
    ]


def proxy() -> list[str]:
    config = {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": str(KUBECONFIG)},
        "hostnameOverride": NODE_NAME,
        "clusterCIDR": POD_NETWORK,
        "mode": "nftables",
        # Masquerading makes Services work without the br_netfilter module.
        "nftables": {"masqueradeAll": True, "minSyncPeriod": "100ms"},
        "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
    }
    return ["kube-proxy", f"--config={_written('proxy.json', config)}"]


def dns() -> list[str]:
    Path("Corefile").write_text(
        f". {{\n bind {NODE_IP}\n kubernetes cluster.local {{\n  kubeconfig {KUBECONFIG} sandbox\n }}\n}}\n"
    )
    return ["coredns", "-conf", "Corefile"]


def _written(name: str, config: Object) -> Path:
    (STATE / name).write_text(json.dumps(config))
    return STATE / name
