//! The pages, in headless Chromium. With RELUME_SCREENSHOTS set to a folder, each is also saved there.

use base64::Engine;
use serde_json::{Value, json};

use crate::cluster::*;
use crate::harness::*;
use crate::looking::{hang, hanging_job};

struct Browser {
    session: Api,
    _driver: Killed,
}

impl Browser {
    fn start(scene: &Scene) -> Self {
        let port = ports();
        let (driver, api) = (
            Killed(scene.start("driver", "chromedriver", &format!("--port={port}"))),
            Api(format!("http://127.0.0.1:{port}")),
        );
        wait_for(|| api.get("/status"));
        // The namespace's only user is root, as whom Chromium starts only without its sandbox.
        let flags = "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                     --disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1320,1300";
        let options = json!({"goog:chromeOptions": {"args": flags.split(' ').collect::<Vec<_>>()}, "goog:loggingPrefs": {"browser": "ALL"}});
        let session = call(&api, "/session", json!({"capabilities": {"alwaysMatch": options}})).unwrap();
        Self {
            session: Api(format!("{}/session/{}", api.0, session["sessionId"].as_str().unwrap())),
            _driver: driver,
        }
    }

    fn open(&self, url: &str) {
        call(&self.session, "/url", json!({"url": url})).unwrap();
    }

    fn eval(&self, expression: &str) -> Value {
        call(&self.session, "/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
            .unwrap()
    }

    #[track_caller]
    fn await_text(&self, text: &str) {
        wait_for(|| self.eval("document.body.innerText").as_str()?.contains(text).then_some(()));
    }

    /// Tries again while the page replaces the element.
    #[track_caller]
    fn on(&self, selector: &str, deed: &str, body: Value) {
        wait_for(|| {
            let found =
                call(&self.session, "/element", json!({"using": "css selector", "value": selector})).ok()?;
            call(
                &self.session,
                &format!("/element/{}/{deed}", found.as_object()?.values().next()?.as_str()?),
                body.clone(),
            )
            .ok()
        });
    }

    /// No script of a user's is there, and the browser has refused or missed nothing but what lacked a token.
    fn check(&self, name: &str) {
        assert_eq!(self.eval("[...document.scripts].filter(it => !it.src.endsWith('/live.js')).length"), 0);
        let log = call(&self.session, "/se/log", json!({"type": "browser"})).unwrap();
        assert!(
            log.as_array().unwrap().iter().all(|line| line["message"].as_str().unwrap().contains("401")),
            "{log}"
        );
        if let Ok(folder) = std::env::var("RELUME_SCREENSHOTS") {
            let png = base64::engine::general_purpose::STANDARD
                .decode(self.session.json("/screenshot")["value"].as_str().unwrap());
            std::fs::write(format!("{folder}/{name}.png"), png.unwrap()).unwrap();
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = client().delete(&self.session.0).send();
    }
}

fn call(api: &Api, path: &str, body: Value) -> Result<Value, String> {
    match api.post(path, "", &body) {
        (200, text) => Ok(serde_json::from_str::<Value>(&text).unwrap()["value"].take()),
        (_, text) => Err(text),
    }
}

#[test]
#[ignore = "needs Chromium"]
fn an_operator_signs_in_sees_an_incident_arrive_and_answers_it() {
    shared_kafka();
    let (scene, port) = (Scene::alone(), ports());
    let _site = scene.start(
        "up",
        RELUME,
        &format!("up --interval 100ms --state-dir up --socket socket --listen 0.0.0.0:{port} --mode approve"),
    );
    let (api, browser) = (Api(format!("http://127.0.0.1:{port}")), Browser::start(&scene));
    wait_for(|| api.get("/readyz"));
    browser.open(&format!("http://{SERVICES}:{port}/"));
    browser.await_text("Sign in above");
    browser.on("#sign-in input", "value", json!({"text": scene.line_of("up/operator.token") + "\n"}));
    browser.await_text("In approve mode");

    // Without stall_after, the runner leaves a hang to the controller.
    hanging_job(&scene, 100_000);
    scene.write("job.toml", &scene.read("job.toml").replace("stall_after = '2s'", ""));
    let _run = scene.run("--agent socket");
    browser.await_text(HOSTILE_SHOWN);
    scene.event("checkpoint_completed", 5);
    hang(&scene);
    browser.await_text("Approve");
    browser.check("cluster");

    browser.on("#findings a", "click", json!({}));
    browser.await_text("no progress for");
    browser.await_text("rank 1");
    assert!(browser.eval("document.querySelector('.curve').getBBox().width").as_f64() > Some(100.0));
    browser.check("incident");
    browser.on("button[data-post$=approve]", "click", json!({}));
    browser.await_text("attempt 2 is making progress");
    assert_eq!(scene.events().restarts(), ["hang"]);

    browser.on(".heading nav a", "click", json!({}));
    browser.await_text("running, in attempt 2");
    scene.event("checkpoint_completed", scene.events().named("checkpoint_completed").len() + 5);
    signal(scene.rank_one(2), rustix::process::Signal::STOP);
    browser.on("button[data-post$=reject]", "click", json!({}));
    browser.await_text("the operator rejected");
    assert_eq!(scene.events().restarts(), ["hang"]);
    browser.check("job");

    let job = scene.event("attempt_started", 1)["job_id"].as_str().unwrap().to_owned();
    scene.stdout(&format!("report {job} --html job.html --url {}", api.0));
    browser.open(&format!("file://{}", scene.path("job.html").display()));
    browser.await_text(HOSTILE_SHOWN);
    assert_eq!(browser.eval("performance.getEntriesByType('resource').length"), 0);
    browser.check("report");
    scene.stdout(&format!("cancel {job} --url {} --token-file up/operator.token", api.0));
}
