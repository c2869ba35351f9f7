from dynorig_perf.job.stage import trusted_authorities


def test_https_works_in_an_image_with_no_ca_store(monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent"))
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))

    assert trusted_authorities().cert_store_stats()["x509_ca"] > 50
