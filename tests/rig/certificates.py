"""Self-signed certificates."""

import subprocess
import uuid


def make_certificate(folder, name):
    """The files of a certificate for a name such as DNS:baton, and of its key."""
    label = uuid.uuid4().hex
    certificate, key = folder / f"{label}.pem", folder / f"{label}.key"
    request = f"openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN={label} -addext"
    files = "-keyout", key, "-out", certificate
    subprocess.run(
        [*request.split(), f"subjectAltName={name}", *files], check=True, capture_output=True
    )
    return certificate, key
