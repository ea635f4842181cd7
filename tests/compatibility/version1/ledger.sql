BEGIN TRANSACTION;
CREATE TABLE batches (
        id INTEGER PRIMARY KEY AUTOINCREMENT, "order" TEXT NOT NULL, sweep TEXT, user_id INTEGER,
        owner TEXT NOT NULL, state TEXT NOT NULL, created_s REAL NOT NULL, finished_s REAL, note TEXT,
        is_cancelled INTEGER NOT NULL DEFAULT 0);
INSERT INTO "batches" VALUES(1,'{"action": "grade", "model": "synthetic-demo", "options": {"within": null, "mpp": null, "force": false, "dry_run": false, "files_only": false, "tiles": false, "regrade": false}, "title": "/srv/lab/qupath/project.qpproj", "sweep": "nightly", "user": null, "user_id": null, "outlives_login": true}','nightly',NULL,'5946ffeaec204c408808203da90f74fd','finished',1799417893.5943878,1799417895.0983572,NULL,0);
CREATE TABLE counts (
        batch INTEGER NOT NULL REFERENCES batches ON DELETE CASCADE, state TEXT NOT NULL,
        count INTEGER NOT NULL, PRIMARY KEY (batch, state)) WITHOUT ROWID;
INSERT INTO "counts" VALUES(1,'left_out',0);
INSERT INTO "counts" VALUES(1,'queued',0);
INSERT INTO "counts" VALUES(1,'running',0);
INSERT INTO "counts" VALUES(1,'skipped',4);
INSERT INTO "counts" VALUES(1,'unchanged',0);
CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT, batch INTEGER NOT NULL REFERENCES batches ON DELETE CASCADE,
        target TEXT NOT NULL, entry_id TEXT NOT NULL, uri TEXT NOT NULL, slide TEXT NOT NULL, link TEXT,
        state TEXT NOT NULL DEFAULT 'queued', attempts INTEGER NOT NULL DEFAULT 0,
        crashes INTEGER NOT NULL DEFAULT 0, is_cancelled INTEGER NOT NULL DEFAULT 0,
        not_before_s REAL NOT NULL DEFAULT 0, reason TEXT, result TEXT);
INSERT INTO "jobs" VALUES(1,1,'"/srv/lab/qupath/project.qpproj"','"1"','file:///srv/lab/qupath/project.qpproj#1','"corrected.tif"',NULL,'skipped',0,0,0,0.0,'"too close to call: 50% of the tumour is necrotic; the cut-off is 50%"','{"slide": "corrected.tif", "status": "skipped", "reason": "too close to call: 50% of the tumour is necrotic; the cut-off is 50%", "label": null, "probability": 0.998852, "positive_fraction": 0.5, "tissue_mm2": 1.179648, "tiles": 18, "regions": 1, "files": null, "reviewed_label": "necrosis", "reviewed_fraction": 0.333333, "positive_mm2": 0.589824, "tumour_mm2": 1.179648, "necrosis_percent": 50.0, "necrosis_score": null, "grade": null, "reviewed_percent": 42.8571, "reviewed_score": 1, "reviewed_grade": null, "reviewer": null, "reviewed_at": null, "needs_review": true, "model": "synthetic-demo", "checksum": "bca8d53580e34e9728af36644690bd0ff17179d2dce71a365f015cc217eee7fc", "uri": "file:///srv/lab/qupath/project.qpproj#1", "notes": ["Its result folder is not here; --files-only writes one"]}');
INSERT INTO "jobs" VALUES(2,1,'"/srv/lab/qupath/project.qpproj"','"2"','file:///srv/lab/qupath/project.qpproj#2','"accepted.tif"',NULL,'skipped',0,0,0,0.0,'null','{"slide": "accepted.tif", "status": "skipped", "reason": null, "label": "necrosis", "probability": 0.998852, "positive_fraction": 0.375, "tissue_mm2": 0.524288, "tiles": 8, "regions": 1, "files": null, "reviewed_label": "necrosis", "reviewed_fraction": 0.375, "positive_mm2": 0.196608, "tumour_mm2": 0.524288, "necrosis_percent": 37.5, "necrosis_score": 1, "grade": null, "reviewed_percent": 37.5, "reviewed_score": 1, "reviewed_grade": null, "reviewer": null, "reviewed_at": null, "needs_review": false, "model": "synthetic-demo", "checksum": "bca8d53580e34e9728af36644690bd0ff17179d2dce71a365f015cc217eee7fc", "uri": "file:///srv/lab/qupath/project.qpproj#2", "notes": ["Its result folder is not here; --files-only writes one"]}');
INSERT INTO "jobs" VALUES(3,1,'"/srv/lab/qupath/project.qpproj"','"3"','file:///srv/lab/qupath/project.qpproj#3','"viable.tif"',NULL,'skipped',0,0,0,0.0,'null','{"slide": "viable.tif", "status": "skipped", "reason": null, "label": "no necrosis", "probability": 0.001283, "positive_fraction": 0.0, "tissue_mm2": 0.393216, "tiles": 6, "regions": 0, "files": null, "reviewed_label": null, "reviewed_fraction": null, "positive_mm2": 0.0, "tumour_mm2": 0.393216, "necrosis_percent": 0.0, "necrosis_score": 0, "grade": null, "reviewed_percent": null, "reviewed_score": null, "reviewed_grade": null, "reviewer": null, "reviewed_at": null, "needs_review": false, "model": "synthetic-demo", "checksum": "bca8d53580e34e9728af36644690bd0ff17179d2dce71a365f015cc217eee7fc", "uri": "file:///srv/lab/qupath/project.qpproj#3", "notes": ["Its result folder is not here; --files-only writes one"]}');
INSERT INTO "jobs" VALUES(4,1,'"/srv/lab/qupath/project.qpproj"','"4"','file:///srv/lab/qupath/project.qpproj#4','"blurred.tif"',NULL,'skipped',0,0,0,0.0,'null','{"slide": "blurred.tif", "status": "skipped", "reason": null, "label": "no necrosis", "probability": 0.001283, "positive_fraction": 0.0, "tissue_mm2": 0.917504, "tiles": 14, "regions": 0, "files": null, "reviewed_label": null, "reviewed_fraction": null, "positive_mm2": 0.0, "tumour_mm2": 0.917504, "necrosis_percent": 0.0, "necrosis_score": 0, "grade": null, "reviewed_percent": null, "reviewed_score": null, "reviewed_grade": null, "reviewer": null, "reviewed_at": null, "needs_review": false, "model": "synthetic-demo", "checksum": "bca8d53580e34e9728af36644690bd0ff17179d2dce71a365f015cc217eee7fc", "uri": "file:///srv/lab/qupath/project.qpproj#4", "notes": ["Its result folder is not here; --files-only writes one"]}');
CREATE TABLE slides (
        id INTEGER PRIMARY KEY AUTOINCREMENT, uri TEXT NOT NULL, model TEXT NOT NULL, target TEXT NOT NULL,
        entry_id TEXT NOT NULL, link TEXT, revision TEXT NOT NULL, settings TEXT NOT NULL, hold TEXT,
        list TEXT, is_problem INTEGER NOT NULL, suspicion REAL NOT NULL, extent REAL NOT NULL,
        updated_s REAL NOT NULL, result TEXT NOT NULL, standing TEXT, UNIQUE (uri, model));
INSERT INTO "slides" VALUES(1,'file:///srv/lab/qupath/project.qpproj#1','synthetic-demo','"/srv/lab/qupath/project.qpproj"','"1"',NULL,'fafbb8b33915962b6c3b2bfd8e7cd115','d2bb421cf9bfa948',NULL,'review',0,1.0,0.5,1799417894.7638121,'{"slide": "corrected.tif", "status": "skipped", "reason": "too close to call: 50% of the tumour is necrotic; the cut-off is 50%", "label": null, "probability": 0.998852, "positive_fraction": 0.5, "tissue_mm2": 1.179648, "tiles": 18, "regions": 1, "files": null, "reviewed_label": "necrosis", "reviewed_fraction": 0.333333, "positive_mm2": 0.589824, "tumour_mm2": 1.179648, "necrosis_percent": 50.0, "necrosis_score": null, "grade": null, "reviewed_percent": 42.8571, "reviewed_score": 1, "reviewed_grade": null, "reviewer": null, "reviewed_at": null, "needs_review": true, "model": "synthetic-demo", "checksum": "bca8d53580e34e9728af36644690bd0ff17179d2dce71a365f015cc217eee7fc", "uri": "file:///srv/lab/qupath/project.qpproj#1", "notes": ["Its result folder is not here; --files-only writes one"]}',NULL);
INSERT INTO "slides" VALUES(2,'file:///srv/lab/qupath/project.qpproj#2','synthetic-demo','"/srv/lab/qupath/project.qpproj"','"2"',NULL,'7cc8411d9f347ff9d6fccceb2310a76c','d2bb421cf9bfa948',NULL,'worklist',0,1.0,0.375,1799417894.7923417,'{"slide": "accepted.tif", "status": "skipped", "reason": null, "label": "necrosis", "probability": 0.998852, "positive_fraction": 0.375, "tissue_mm2": 0.524288, "tiles": 8, "regions": 1, "files": null, "reviewed_label": "necrosis", "reviewed_fraction": 0.375, "positive_mm2": 0.196608, "tumour_mm2": 0.524288, "necrosis_percent": 37.5, "necrosis_score": 1, "grade": null, "reviewed_percent": 37.5, "reviewed_score": 1, "reviewed_grade": null, "reviewer": null, "reviewed_at": null, "needs_review": false, "model": "synthetic-demo", "checksum": "bca8d53580e34e9728af36644690bd0ff17179d2dce71a365f015cc217eee7fc", "uri": "file:///srv/lab/qupath/project.qpproj#2", "notes": ["Its result folder is not here; --files-only writes one"]}',NULL);
INSERT INTO "slides" VALUES(3,'file:///srv/lab/qupath/project.qpproj#3','synthetic-demo','"/srv/lab/qupath/project.qpproj"','"3"',NULL,'cb512345692ad802964fb72aa5d2fb29','d2bb421cf9bfa948',NULL,'worklist',0,0.0,0.0,1799417894.8092847,'{"slide": "viable.tif", "status": "skipped", "reason": null, "label": "no necrosis", "probability": 0.001283, "positive_fraction": 0.0, "tissue_mm2": 0.393216, "tiles": 6, "regions": 0, "files": null, "reviewed_label": null, "reviewed_fraction": null, "positive_mm2": 0.0, "tumour_mm2": 0.393216, "necrosis_percent": 0.0, "necrosis_score": 0, "grade": null, "reviewed_percent": null, "reviewed_score": null, "reviewed_grade": null, "reviewer": null, "reviewed_at": null, "needs_review": false, "model": "synthetic-demo", "checksum": "bca8d53580e34e9728af36644690bd0ff17179d2dce71a365f015cc217eee7fc", "uri": "file:///srv/lab/qupath/project.qpproj#3", "notes": ["Its result folder is not here; --files-only writes one"]}',NULL);
INSERT INTO "slides" VALUES(4,'file:///srv/lab/qupath/project.qpproj#4','synthetic-demo','"/srv/lab/qupath/project.qpproj"','"4"',NULL,'ae540f44dae520a58746a8eae5660784','d2bb421cf9bfa948',NULL,'worklist',0,0.0,0.0,1799417894.825552,'{"slide": "blurred.tif", "status": "skipped", "reason": null, "label": "no necrosis", "probability": 0.001283, "positive_fraction": 0.0, "tissue_mm2": 0.917504, "tiles": 14, "regions": 0, "files": null, "reviewed_label": null, "reviewed_fraction": null, "positive_mm2": 0.0, "tumour_mm2": 0.917504, "necrosis_percent": 0.0, "necrosis_score": 0, "grade": null, "reviewed_percent": null, "reviewed_score": null, "reviewed_grade": null, "reviewer": null, "reviewed_at": null, "needs_review": false, "model": "synthetic-demo", "checksum": "bca8d53580e34e9728af36644690bd0ff17179d2dce71a365f015cc217eee7fc", "uri": "file:///srv/lab/qupath/project.qpproj#4", "notes": ["Its result folder is not here; --files-only writes one"]}',NULL);
CREATE TABLE sweeps (name TEXT PRIMARY KEY, last_run_s REAL NOT NULL, paused TEXT);
INSERT INTO "sweeps" VALUES('nightly',1799417893.5942166,NULL);
CREATE INDEX unfinished_batches ON batches (owner) WHERE state != 'finished';
CREATE UNIQUE INDEX one_run_of_a_sweep ON batches (sweep) WHERE state != 'finished';
CREATE INDEX old_batches ON batches (finished_s);
CREATE INDEX batches_of_sweep ON batches (sweep);
CREATE INDEX batches_of_user ON batches (user_id);
CREATE INDEX jobs_of_batch ON jobs (batch);
CREATE INDEX jobs_by_state ON jobs (batch, state);
CREATE INDEX next_job ON jobs (batch, not_before_s) WHERE state = 'queued';
CREATE UNIQUE INDEX one_job_on_a_slide ON jobs (uri) WHERE state = 'running';
CREATE TRIGGER count_jobs AFTER UPDATE OF state ON jobs BEGIN
        UPDATE counts SET count = count - 1 WHERE batch = old.batch AND state = old.state;
        INSERT INTO counts VALUES (new.batch, new.state, 1)
            ON CONFLICT (batch, state) DO UPDATE SET count = count + 1;
        END;
CREATE INDEX problems ON slides (updated_s DESC, model) WHERE is_problem;
CREATE INDEX most_suspicious ON slides (list, suspicion DESC, extent DESC, id, model);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('batches',1);
INSERT INTO "sqlite_sequence" VALUES('jobs',4);
INSERT INTO "sqlite_sequence" VALUES('slides',4);
COMMIT;
PRAGMA user_version = 1;
