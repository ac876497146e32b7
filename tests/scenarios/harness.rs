//! A folder for a scenario, the processes that it starts there, and ways to wait for what they do.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use serde_json::Value;

pub const RELUME: &str = env!("CARGO_BIN_EXE_relume");
pub const ANY_PORT: &str = "127.0.0.1:0";
/// No condition takes this long unless something is broken.
const PATIENCE: Duration = Duration::from_secs(240);

static CPUS: RwLock<()> = RwLock::new(());

pub struct Scene {
    folder: tempfile::TempDir,
    _turn: (Option<RwLockReadGuard<'static, ()>>, Option<RwLockWriteGuard<'static, ()>>),
}

impl Scene {
    pub fn new() -> Self {
        let turn = CPUS.read().unwrap_or_else(PoisonError::into_inner);
        Self { folder: tempfile::tempdir().unwrap(), _turn: (Some(turn), None) }
    }

    /// For a scenario that fills the CPUs, or that another's load would disturb.
    pub fn alone() -> Self {
        let turn = CPUS.write().unwrap_or_else(PoisonError::into_inner);
        Self { folder: tempfile::tempdir().unwrap(), _turn: (None, Some(turn)) }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().canonicalize().unwrap().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), text).unwrap();
    }

    /// Copies a folder of `examples` to `to`.
    pub fn example(&self, name: &str, to: &str) {
        for file in
            Path::new(env!("CARGO_MANIFEST_DIR")).join("examples").join(name).read_dir().unwrap().flatten()
        {
            if let Ok(text) = std::fs::read_to_string(file.path()) {
                self.write(&format!("{to}/{}", file.file_name().display()), &text);
            }
        }
    }

    /// What a shell's command line prints, which must succeed.
    #[track_caller]
    pub fn shell(&self, line: &str) -> String {
        let output = self.command("sh", &["-ec", line]).output().unwrap();
        assert!(output.status.success(), "{line}: {output:?}");
        String::from_utf8_lossy(&output.stdout).trim().to_owned()
    }

    /// Empty if there is no such file.
    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&std::fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }

    /// Waits for a whole line in a file.
    #[track_caller]
    pub fn line_of(&self, name: &str) -> String {
        wait_for(|| Some(self.read(name).split_once('\n')?.0.to_owned()))
    }

    /// Writes `job.toml` for a shell script, which finds `relume` on its PATH.
    pub fn job(&self, script: &str, settings: &str) {
        self.write("job.sh", script);
        self.write("job.toml", &format!("command = ['sh', 'job.sh']\n{settings}"));
    }

    pub fn command(&self, program: &str, args: &[&str]) -> Command {
        let path =
            format!("{}:{}", Path::new(RELUME).parent().unwrap().display(), std::env::var("PATH").unwrap());
        let mut command = Command::new(program);
        command.args(args).current_dir(self.path("")).stdin(Stdio::null()).env("PATH", path);
        command
            .env("XDG_STATE_HOME", self.path("home"))
            .env_remove("RELUME_AGENT")
            .env_remove("RELUME_CONFIG")
            .env_remove("RELUME_URL")
            .env("RELUME_LOG", "info");
        let is_foreign = |name: &[u8]| name.starts_with(b"OTEL_") || name.starts_with(b"SLURM");
        for (name, _) in std::env::vars_os().filter(|it| is_foreign(it.0.as_encoded_bytes())) {
            command.env_remove(name);
        }
        // Without the scenario's own settings, Slurm's commands would look for the host's cluster.
        command.env(
            "SLURM_CONF",
            Some(self.path("slurm/slurm.conf")).filter(|it| it.exists()).unwrap_or("/dev/null".into()),
        );
        command
    }

    pub fn output(&self, args: &str) -> Output {
        self.command(RELUME, &args.split(' ').collect::<Vec<_>>()).output().unwrap()
    }

    /// What a command that must succeed prints.
    #[track_caller]
    pub fn stdout(&self, args: &str) -> String {
        let output = self.output(args);
        assert!(output.status.success(), "{args}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Starts a program, with its output in `NAME.out` and `NAME.log`.
    pub fn start(&self, name: &str, program: &str, args: &str) -> Running {
        let [out, log] = ["out", "log"].map(|ending| self.path(&format!("{name}.{ending}")));
        let mut command = self.command(program, &args.split(' ').collect::<Vec<_>>());
        let child =
            command.stdout(File::create(out).unwrap()).stderr(File::create(&log).unwrap()).spawn().unwrap();
        Running { child, log }
    }

    /// What a command that must fail with this status says.
    #[track_caller]
    pub fn complaint(&self, args: &str, status: i32) -> String {
        let output = self.output(args);
        assert_eq!(output.status.code(), Some(status), "{args}: {output:?}");
        String::from_utf8(output.stderr).unwrap()
    }

    /// Starts `relume run job.toml` with events in `events`. It finds no agent but one that `flags` name.
    pub fn run(&self, flags: &str) -> Running {
        let agent = if flags.contains("--agent") { "" } else { "--no-agent " };
        self.start(
            "run",
            RELUME,
            format!("run job.toml --events events --interval 100ms {agent}{flags}").trim_end(),
        )
    }

    pub fn events(&self) -> Events {
        Events::parse(&self.read("events"))
    }

    /// Waits for the first finding of this kind.
    #[track_caller]
    pub fn finding(&self, kind: &str) -> Value {
        wait_for(|| {
            let events = self.events();
            let found = events.findings(kind).first().cloned().cloned();
            assert!(found.is_some() || !events.has_ended(), "no {kind} in {events:#?}");
            found
        })
    }

    /// Waits for the `count`th event of this name.
    #[track_caller]
    pub fn event(&self, name: &str, count: usize) -> Value {
        wait_for(|| {
            let events = self.events();
            let found = events.named(name).get(count - 1).cloned().cloned();
            assert!(found.is_some() || !events.has_ended(), "no {name} number {count} in {events:#?}");
            found
        })
    }
}

#[derive(Debug)]
pub struct Events(pub Vec<Value>);

impl Events {
    pub fn parse(lines: &str) -> Self {
        let whole = lines.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let mut events: Vec<Value> = whole.map(|line| serde_json::from_str(line).unwrap()).collect();
        // A failure's details are in the job's own events alone, which are otherwise the same as the site's.
        events.iter_mut().filter_map(Value::as_object_mut).for_each(|event| drop(event.remove("details")));
        Self(events)
    }

    pub fn named(&self, name: &str) -> Vec<&Value> {
        self.0.iter().filter(|event| event["event"] == name).collect()
    }

    /// One field of every event of this name, as text.
    pub fn field(&self, name: &str, field: &str) -> Vec<String> {
        let text =
            |event: &&Value| event[field].as_str().map_or_else(|| event[field].to_string(), String::from);
        self.named(name).iter().map(text).collect()
    }

    pub fn findings(&self, kind: &str) -> Vec<&Value> {
        self.named("finding_opened").into_iter().filter(|finding| finding["kind"] == kind).collect()
    }

    /// The reasons for the restarts that were started.
    pub fn restarts(&self) -> Vec<&str> {
        let restarts =
            self.named("action_started").into_iter().filter(|action| action["action"] == "restart");
        restarts.map(|action| action["reason"].as_str().unwrap()).collect()
    }

    /// Each action that disturbs a job, as `action:reason`. A busy machine may add precautionary checkpoints.
    pub fn disturbances(&self) -> Vec<String> {
        let started =
            self.field("action_started", "action").into_iter().zip(self.field("action_started", "reason"));
        started
            .filter(|(action, _)| action != "checkpoint")
            .map(|(action, reason)| format!("{action}:{reason}"))
            .collect()
    }

    /// A run that was cancelled may be followed by another.
    fn has_ended(&self) -> bool {
        self.0.last().is_some_and(|event| event["event"] == "job_finished" && event["outcome"] != "cancelled")
    }

    #[track_caller]
    pub fn assert_untroubled(&self) {
        for name in ["finding_opened", "action_started", "action_withheld", "checkpoint_rejected"] {
            assert!(self.named(name).is_empty(), "{:#?}", self.named(name));
        }
    }
}

/// A process of the scenario's, which ends with it.
pub struct Running {
    pub child: Child,
    log: PathBuf,
}

impl Running {
    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    pub fn status(&mut self) -> Option<i32> {
        wait_for(|| self.child.try_wait().unwrap()).code()
    }

    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.status();
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    /// The HTTP address that it was given.
    #[track_caller]
    pub fn api(&self) -> Api {
        let api = wait_for(|| Some(Api(self.log().split_once("serving ")?.1.split_once('\n')?.0.to_owned())));
        wait_for(|| api.get("/readyz"));
        api
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            self.signal(Signal::TERM);
            self.signal(Signal::CONT);
            self.child.wait().unwrap();
        }
        if std::thread::panicking() {
            eprintln!("--- {:?}\n{}", self.log, std::fs::read_to_string(&self.log).unwrap_or_default());
        }
    }
}

pub fn client() -> reqwest::blocking::Client {
    let client = reqwest::blocking::Client::builder().no_proxy().tls_built_in_root_certs(false);
    client.timeout(PATIENCE).build().unwrap()
}

pub struct Api(pub String);

impl Api {
    /// The status and the body.
    pub fn post(&self, path: &str, token: &str, body: &Value) -> (u16, String) {
        let request =
            client().post(format!("{}{path}", self.0)).header("Authorization", format!("Bearer {token}"));
        let response = request.body(body.to_string()).send().unwrap();
        (response.status().as_u16(), response.text().unwrap())
    }

    pub fn get(&self, path: &str) -> Option<String> {
        client().get(format!("{}{path}", self.0)).send().ok()?.error_for_status().ok()?.text().ok()
    }

    /// The whole journal.
    pub fn events(&self) -> Events {
        let (mut events, mut after) = (Vec::new(), Value::from(0));
        loop {
            let page = self.json(&format!("/api/v1/events?after={after}"));
            if page["next"] == after {
                return Events(events);
            }
            events.extend(page["events"].as_array().unwrap().iter().cloned());
            after = page["next"].clone();
        }
    }

    /// Waits for the `count`th event of this name.
    #[track_caller]
    pub fn event(&self, name: &str, count: usize) -> Value {
        wait_for(|| {
            let events = self.events();
            let found = events.named(name).get(count - 1).cloned().cloned();
            let has_failed = events.field("job_finished", "outcome").contains(&"failed".into());
            assert!(found.is_some() || !has_failed, "no {name} number {count} in {events:#?}");
            found
        })
    }

    pub fn json(&self, path: &str) -> Value {
        serde_json::from_str(&self.get(path).unwrap()).unwrap()
    }

    /// The value of the first series whose line holds all of `parts`.
    pub fn metric(&self, parts: &[&str]) -> Option<f64> {
        let metrics = self.get("/metrics")?;
        let line = metrics
            .lines()
            .find(|line| !line.starts_with('#') && parts.iter().all(|part| line.contains(part)))?;
        line.rsplit(' ').next()?.parse().ok()
    }

    /// Waits until this many more samples have been diagnosed.
    #[track_caller]
    pub fn pass_samples(&self, count: u32) {
        let samples = || self.metric(&["relume_samples_total"]).unwrap();
        let target = samples() + f64::from(count);
        wait_for(|| (samples() >= target).then_some(()));
    }
}

#[track_caller]
pub fn wait_for<T>(mut condition: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = condition() {
            return value;
        }
        assert!(Instant::now() < deadline, "the condition never held");
        std::thread::sleep(Duration::from_millis(50));
    }
}

pub fn pid(number: impl ToString) -> Pid {
    Pid::from_raw(number.to_string().parse().unwrap()).unwrap()
}

pub fn signal(process: impl ToString, signal: Signal) {
    rustix::process::kill_process(pid(process), signal).unwrap();
}

pub fn is_alive(process: impl ToString) -> bool {
    let stat = relume_host::procfs::Proc::host().stat(process.to_string().parse().unwrap());
    stat.is_some_and(|stat| stat.state != b'Z')
}

/// As a TOML string, and as it must be shown.
pub const HOSTILE: &str = r#""<script>alert('1')</script>\"\n\u001b[2J""#;
pub const HOSTILE_SHOWN: &str = r#"<script>alert('1')</script>"\n\u{1b}[2J"#;

/// A job of `relume load`, for which these settings give everything that relume can use.
pub const LOAD: &str = "exec relume load --checkpoints ck --checkpoint-every 20 --result result --cpu 0.02";
pub const PROTECTED: &str = "[checkpoint]\npath = 'ck/state.*'\nrequest = { signal = 'USR1' }\n\
                             [progress]\npattern = '^step (\\d+)'\n";

impl Scene {
    /// Holds if `result` is that of an undisturbed `relume load` of this many steps.
    #[track_caller]
    pub fn assert_right_result(&self, steps: u32) {
        self.stdout(&format!("load --steps {steps} --step-time 1us --result expected"));
        assert_eq!(self.read("result"), self.read("expected"));
    }

    /// The pid of rank 1 in the `attempt`th start of `relume load`.
    #[track_caller]
    pub fn rank_one(&self, attempt: usize) -> u32 {
        wait_for(|| {
            self.read("run.out").split("rank 1 has pid ").nth(attempt)?.split_once('\n')?.0.parse().ok()
        })
    }
}
