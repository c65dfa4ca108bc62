"""A real MySQL on loopback."""

import secrets
import subprocess
from pathlib import Path

import pymysql

from gpu_spawner.demo import binaries
from gpu_spawner.demo.process import LOOPBACK, Process, free_ports

PACKAGES = ("mysql-server==8.4.2",)
_OPTIONS = (
    # Needed only as root. For anybody else it is a warning.
    "--user=root",
    "--skip-log-bin",
    "--performance-schema=off",
    "--innodb-doublewrite=off",
    "--innodb-flush-method=nosync",
    "--innodb-redo-log-capacity=8M",
)


class MySQL:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        [self._port] = free_ports(1)
        self.password = secrets.token_hex(8)

    def __enter__(self):
        directory, mysqld = self._directory, binaries.install(PACKAGES) / "mysqld"
        command = [mysqld, "--no-defaults", f"--datadir={directory / 'data'}", *_OPTIONS]
        subprocess.run([*command, "--initialize-insecure"], check=True, capture_output=True)
        (first := directory / "first.sql").write_text(
            f"ALTER USER root@localhost IDENTIFIED BY '{self.password}';"
        )
        listening = [
            f"--bind-address={LOOPBACK}",
            f"--port={self._port}",
            "--socket=",
            "--mysqlx=0",
        ]
        command += [*listening, f"--init-file={first}"]
        self._process = Process("MySQL", command, log=directory / "log")
        self._process.wait_until(self._answers)
        return self

    def __exit__(self, *exc_info):
        self._process.kill()

    def new_database(self) -> str:
        """Its defaults are those of an old server, which our tables must not take on."""
        name = f"history_{secrets.token_hex(4)}"
        with self._connect() as connection:
            connection.cursor().execute(f"CREATE DATABASE {name} CHARACTER SET latin1")
        return f"mysql+pymysql://root:{self.password}@{LOOPBACK}:{self._port}/{name}"

    def _connect(self):
        return pymysql.connect(host=LOOPBACK, port=self._port, user="root", password=self.password)

    def _answers(self):
        try:
            self._connect().close()
        except pymysql.OperationalError:
            return False
        return True
