//! Lightning and Hugging Face scripts that know nothing of relume, under `--format auto`.
//!
//! A script takes a tenth of a second for each step while there is a file `slow`, so that it can be killed in time.

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::*;

const PYTHON: &str = "python-for-training";

/// Two calls of `fit`, with shuffled data, dropout, accumulated gradients, a scheduler that follows the
/// validation, and a best model that is tested at the end.
const LIGHTNING: &str = r#"
import hashlib, os, time
import lightning as L, torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
    def loss(self, rows):
        return (self.net(rows) - rows.sum(1, keepdim=True)).square().mean()
    def on_train_epoch_start(self):
        self.losses = []
    def training_step(self, rows, _):
        if os.path.exists("slow") and self.trainer.max_epochs > 1:
            time.sleep(0.05)
        print("trained", self.trainer.max_epochs, self.global_step, flush=True)
        self.losses.append(self.loss(rows))
        return self.losses[-1]
    def validation_step(self, rows, _):
        self.log("val_loss", self.loss(rows))
    def test_step(self, rows, _):
        print("testing", flush=True)
        while os.path.exists("hold"):
            time.sleep(0.05)
        self.log("test_loss", self.loss(rows))
    def configure_optimizers(self):
        adam = torch.optim.Adam(self.parameters(), lr=0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(adam, patience=0, factor=0.8)
        return {"optimizer": adam, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}

L.seed_everything(1)
rows, model = torch.randn(160, 4), Model()
train, other = DataLoader(rows, batch_size=4, shuffle=True), DataLoader(rows, batch_size=80)
L.Trainer(max_epochs=1, enable_checkpointing=False, logger=False).fit(model, train, other)
best = ModelCheckpoint(monitor="val_loss", save_last=True)
trainer = L.Trainer(max_epochs=12, accumulate_grad_batches=2, callbacks=[best], enable_progress_bar=False)
trainer.fit(model, train, other)
weights = hashlib.sha256(b"".join(it.detach().numpy().tobytes() for it in model.parameters())).hexdigest()
result = [trainer.global_step, weights, trainer.callback_metrics["val_loss"].item()]
result += [os.path.basename(best.best_model_path), trainer.test(model, other, ckpt_path="best")]
print(result, file=open("result", "w"))
"#;

/// It has no flag for resuming, and sets its folder itself.
const TRAINER: &str = r#"
import hashlib, os, time
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed

class Pace(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        print("trained", state.global_step, flush=True)
        if os.path.exists("slow"):
            time.sleep(0.1)

set_seed(1)
model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (72, 8))]
settings = TrainingArguments("out", max_steps=150, per_device_train_batch_size=4, learning_rate=0.01,
    eval_strategy="steps", eval_steps=15, save_steps=15, save_total_limit=2, load_best_model_at_end=True,
    report_to=[], disable_tqdm=True, use_cpu=True)
trainer = Trainer(model, settings, train_dataset=rows, eval_dataset=rows[:8], callbacks=[Pace()])
output = trainer.train()
weights = hashlib.sha256(b"".join(it.detach().numpy().tobytes() for it in model.parameters())).hexdigest()
result = [output.global_step, weights, round(output.training_loss, 4), trainer.state.best_model_checkpoint]
print(result, sorted(os.listdir("out")), file=open("result", "w"))
"#;

/// Starts `relume run --format auto` on a command, with events in `events`.
pub fn run_unedited(scene: &Scene, command: &str) -> Running {
    let flags = "--name job --format auto --no-agent --events events --interval 100ms";
    scene.start("run", RELUME, &format!("run {flags} -- {command}"))
}

/// Kills this attempt, and gives the checkpoint of the next one.
#[track_caller]
pub fn kill_attempt(scene: &Scene, attempt: usize) -> String {
    signal(&scene.event("attempt_started", attempt)["pid"], Signal::KILL);
    scene.event("attempt_started", attempt + 1)["checkpoint"].as_str().unwrap().to_owned()
}

/// Waits for a save that is yet to come, and whose path has this in it.
#[track_caller]
pub fn next_save(scene: &Scene, part: &str) -> Value {
    let seen = scene.events().named("checkpoint_completed").len();
    let mut saves = (seen + 1..).map(|count| scene.event("checkpoint_completed", count));
    saves.find(|save| save["path"].as_str().unwrap().contains(part)).unwrap()
}

/// A slow job's script, and the same script at full speed in `plain`, without relume.
fn scene_with(script: &str) -> (Scene, Running) {
    let scene = Scene::alone();
    scene.write("train.py", script);
    scene.write("slow", "");
    scene.write("plain/train.py", script);
    let plain = scene.start("plain", "env", &format!("-C plain OMP_NUM_THREADS=1 {PYTHON} train.py"));
    (scene, plain)
}

fn command() -> String {
    format!("env OMP_NUM_THREADS=1 {PYTHON} train.py")
}

#[test]
#[ignore = "needs Lightning: run tests/services/run.sh"]
fn lightning_is_rehearsed_and_killed_and_ends_with_the_same_weights_and_best_model() {
    let (scene, mut plain) = scene_with(LIGHTNING);
    scene.write("hold", "");
    let verdict = scene.stdout(&format!("rehearse --name job --format auto --json -- {}", command()));
    assert!(verdict.contains(r#""carried_on":true"#), "{verdict}");

    let mut run = run_unedited(&scene, &command());
    next_save(&scene, "last.ckpt");
    kill_attempt(&scene, 1);
    std::fs::remove_file(scene.path("slow")).unwrap();
    wait_for(|| scene.read("run.out").contains("testing").then_some(()));
    let trained = scene.read("run.out").matches("trained").count();
    kill_attempt(&scene, 2);
    std::fs::remove_file(scene.path("hold")).unwrap();

    assert_eq!((run.status(), plain.status()), (Some(0), Some(0)));
    assert_eq!(scene.line_of("result"), scene.line_of("plain/result"));
    let output = scene.read("run.out");
    assert!(!output.contains("trained 1 ") && !output.contains("trained 12 0\n"), "{output}");
    assert_eq!(output.matches("trained").count(), trained, "the last attempt had only to test");
}

#[test]
#[ignore = "needs Lightning: run tests/services/run.sh"]
fn lightning_without_a_seed_keeps_its_split_and_goes_on_after_a_term() {
    let scene = Scene::alone();
    let (model, _) = LIGHTNING.split_once("L.seed_everything").unwrap();
    let training = "rows, other = torch.utils.data.random_split(torch.randn(160, 4), [120, 40])\n\
        print(other.indices, file=open('splits', 'a'), flush=True)\n\
        trainer = L.Trainer(max_epochs=12, enable_progress_bar=False)\n\
        trainer.fit(Model(), DataLoader(rows, batch_size=4), DataLoader(other, batch_size=40))\n\
        print(trainer.global_step, file=open('result', 'w'))\n";
    scene.write("train.py", &format!("{model}{training}"));
    scene.write("slow", "");
    let mut run = run_unedited(&scene, &command());
    scene.event("checkpoint_completed", 1);
    signal(&scene.event("attempt_started", 1)["pid"], Signal::TERM);
    assert_eq!(scene.event("attempt_ended", 1)["exit_code"], 0);
    std::fs::remove_file(scene.path("slow")).unwrap();

    assert_eq!((run.status(), scene.read("result").as_str()), (Some(0), "360\n"));
    assert_eq!(scene.read("splits"), format!("{0}\n{0}\n", scene.read("splits").lines().next().unwrap()));
}

#[test]
#[ignore = "needs Transformers: run tests/services/run.sh"]
fn the_trainer_saves_on_request_is_killed_and_ends_with_the_same_weights_and_checkpoints() {
    let (scene, mut plain) = scene_with(TRAINER);
    let mut run = run_unedited(&scene, &command());
    next_save(&scene, "out/checkpoint-");
    kill_attempt(&scene, 1);

    next_save(&scene, "out/checkpoint-");
    scene.stdout("checkpoint job --wait");
    kill_attempt(&scene, 2);
    std::fs::remove_file(scene.path("slow")).unwrap();

    assert_eq!((run.status(), plain.status()), (Some(0), Some(0)));
    assert_eq!(scene.line_of("result"), scene.line_of("plain/result"));
    assert_eq!(scene.read("run.out").matches("trained 1\n").count(), 1);
    let saves = scene.events().field("checkpoint_completed", "path");
    assert!(saves.iter().any(|path| path.contains("/call1-checkpoint-")), "{saves:?}");
}

#[test]
#[ignore = "needs Python: run tests/services/run.sh"]
fn the_users_sitecustomize_still_runs_and_other_python_processes_are_left_alone() {
    let scene = Scene::new();
    scene.write("own/sitecustomize.py", "mark = 'mine'\n");
    scene.write(
        "look.py",
        "import builtins, sys\n\
         modules = sorted(name for name in sys.modules if name != 'relume_hooks' and name != '__future__')\n\
         print(getattr(sys.modules['sitecustomize'], 'mark', None), sys.path, modules, builtins.open)\n",
    );
    scene.write("job.sh", &format!("PYTHONPATH=$PYTHONPATH:own {PYTHON} look.py\n"));
    let plain = scene.shell(&format!("PYTHONPATH=own {PYTHON} look.py"));
    assert!(plain.starts_with("mine "), "{plain}");
    assert_eq!(scene.stdout("run --no-agent --format lightning -- sh job.sh").trim(), plain);

    scene.write("train.py", LIGHTNING);
    assert!(scene.complaint("run --format auto -- python3 -I train.py", 2).contains("leave that option out"));
}
