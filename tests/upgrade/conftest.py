from tests.infra.aws.conftest import _clients, cloud, gateway, project_on_mocks

__all__ = ["_clients", "cloud", "gateway", "project_on_mocks"]
