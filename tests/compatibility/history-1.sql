-- A history at revision 1, as SQLite dumps it. Every later release must open it, so never edit it.
BEGIN TRANSACTION;
CREATE TABLE gpu_spawner_capacity (
    time DOUBLE NOT NULL,
    model TEXT NOT NULL,
    gpus INTEGER NOT NULL,
    PRIMARY KEY (time, model)
);
INSERT INTO "gpu_spawner_capacity" VALUES(1772323000.0,'Tesla-T4',4);
CREATE TABLE gpu_spawner_erasures (
    user_hash TEXT NOT NULL,
    time DOUBLE NOT NULL,
    PRIMARY KEY (user_hash)
);
INSERT INTO "gpu_spawner_erasures" VALUES('3d30f595070e858a9573e432377bea27a7fb1a19aa298943e414d3c839d34783',1772330000.0);
CREATE TABLE gpu_spawner_runs (
    id TEXT NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    user TEXT NOT NULL,
    team TEXT NOT NULL,
    gpus INTEGER NOT NULL,
    submitted DOUBLE NOT NULL,
    last_seen DOUBLE NOT NULL,
    started DOUBLE,
    ended DOUBLE,
    ending TEXT NOT NULL,
    estimated BOOLEAN NOT NULL,
    model TEXT NOT NULL,
    models TEXT NOT NULL,
    cpu BIGINT NOT NULL,
    memory BIGINT NOT NULL,
    busy_seconds DOUBLE,
    wait BIGINT GENERATED ALWAYS AS (CAST(round(started - submitted) AS BIGINT)) STORED,
    gpu_seconds DOUBLE GENERATED ALWAYS AS (gpus * (ended - started)) STORED,
    busy_gpu_seconds DOUBLE GENERATED ALWAYS AS (gpus * busy_seconds) STORED,
    PRIMARY KEY (id)
);
INSERT INTO "gpu_spawner_runs" VALUES('1f0c','notebook','hub/jupyter-ada','ada','vision',2,1772323200.0,1772326860.0,1772323260.0,1772326860.0,'idle',0,'Tesla-T4','Tesla-T4|NVIDIA-L4',4000,17179869184,900.0);
INSERT INTO "gpu_spawner_runs" VALUES('2a7d','wrapper','batch/train','bo','speech',1,1772323300.0,1772330500.0,1772323300.0,1772330500.0,'unknown',1,'Tesla-T4','',0,0,NULL);
INSERT INTO "gpu_spawner_runs" VALUES('3b9e','notebook','hub/jupyter-bo','bo','speech',8,1772323400.0,1772323400.0,NULL,1772323400.0,'refused',0,'','',0,0,NULL);
INSERT INTO "gpu_spawner_runs" VALUES('4c21','model','models/chat','','speech',1,1772323500.0,1772330500.0,1772323500.0,NULL,'',0,'Tesla-T4','',0,0,NULL);
CREATE TABLE gpu_spawner_version (
    version_num VARCHAR(32) NOT NULL,
    CONSTRAINT gpu_spawner_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "gpu_spawner_version" VALUES('1');
CREATE INDEX gpu_spawner_runs_by_time ON gpu_spawner_runs (ended, submitted, started, gpus, user);
CREATE INDEX gpu_spawner_runs_long ON gpu_spawner_runs (started) WHERE ended - started > 86400;
CREATE INDEX gpu_spawner_runs_by_owner ON gpu_spawner_runs (team, user, model, wait, started, ended, gpu_seconds, busy_gpu_seconds);
CREATE INDEX gpu_spawner_runs_unmet ON gpu_spawner_runs (team, user, models, ending, ended, started) WHERE started IS NULL;
COMMIT;
