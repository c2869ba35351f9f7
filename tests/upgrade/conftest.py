from tests.infra.aws.conftest import _clients, cloud, moto_url, project_on_mocks

__all__ = ["_clients", "cloud", "moto_url", "project_on_mocks"]
