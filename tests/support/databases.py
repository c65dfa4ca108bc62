"""A real PostgreSQL and a real MySQL, on loopback."""

import os
import secrets
import subprocess
from pathlib import Path

import psycopg
import pymysql

from gpu_spawner.demo import binaries
from gpu_spawner.demo.process import LOOPBACK, Process, free_ports

POSTGRES_PACKAGES = ("postgresql==17.6",)
# PostgreSQL does not run as root. In a user namespace of its own, it is an ordinary user.
_AS_A_USER = ["/usr/bin/env", "unshare", "--user", "--map-user=65534"] if os.getuid() == 0 else []


class Postgres:
    """After `stop`, `start` brings it back with the same address and data."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._data = directory, directory / "data"
        self._programs = binaries.install(POSTGRES_PACKAGES)
        [self._port] = free_ports(1)
        self.password = secrets.token_hex(8)
        self._server = f"postgresql://gpu:{self.password}@{LOOPBACK}:{self._port}"

    def __enter__(self):
        (password := self._directory / "password").write_text(self.password)
        options = ["--no-sync", "--auth=scram-sha-256", "-U", "gpu", "-E", "UTF8", "--no-locale"]
        command = [*_AS_A_USER, self._programs / "initdb", *options, f"--pwfile={password}"]
        subprocess.run([*command, self._data], check=True, stdout=subprocess.DEVNULL)
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop()

    def start(self):
        options = ["-D", self._data, "-F", "-h", LOOPBACK, "-p", str(self._port), "-k", ""]
        command = [*_AS_A_USER, self._programs / "postgres", *options]
        self._process = Process("PostgreSQL", command, log=self._directory / "log")
        self._process.wait_until(self._answers)

    def stop(self):
        self._process.stop(grace=10)

    def new_database(self) -> str:
        name = f"history_{secrets.token_hex(4)}"
        with psycopg.connect(f"{self._server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{self._server}/{name}"

    def _answers(self):
        try:
            psycopg.connect(f"{self._server}/postgres").close()
        except psycopg.OperationalError:
            return False
        return True


MYSQL_PACKAGES = ("mysql-server==8.4.2",)
_MYSQL_OPTIONS = (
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
        directory, mysqld = self._directory, binaries.install(MYSQL_PACKAGES) / "mysqld"
        command = [mysqld, "--no-defaults", f"--datadir={directory / 'data'}", *_MYSQL_OPTIONS]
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
