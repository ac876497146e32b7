//! Starts a solver at a given time, though the case's `controlDict` says otherwise.
//!
//! No flag or variable overrides `startFrom`. So the solver gets `-case` with a stand-in in the workspace: links to all
//! that the case holds, and a `controlDict` that includes the case's own and then sets the time.
//!
//! A parallel run writes into its linked `processor` folders, and so into the case. A serial run would make its time
//! folders in the stand-in. So it gets a link to the stand-in, which is turned to the real case as soon as the
//! `controlDict` is open: that includes a named pipe first, and the pipe's writer turns the link before it lets go.

use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode};

/// Its arguments are the case, the link and the pipe, and then the solver's command. It runs on the solver's host.
const TURN_LINK: &str = r#"({ ln -sfn "$1" "$2"; rm -f "$3"; : > "$3"; } > "$3" &); shift 3; exec "$@""#;

fn folder(workspace: &Path) -> PathBuf {
    workspace.join("stand-in")
}

fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    folder.read_dir()?.map(|entry| Ok(entry?.path())).collect()
}

fn link_entries(from: &Path, to: &Path, but: &str) -> io::Result<()> {
    std::fs::create_dir_all(to)?;
    for path in entries(from)?.iter().filter(|path| !path.ends_with(but)) {
        symlink(path, to.join(path.file_name().unwrap_or_default()))?;
    }
    Ok(())
}

/// Moves a file or a folder, into one of its name if there is one. It overwrites nothing.
fn merge(from: &Path, to: &Path) -> io::Result<()> {
    if from.is_dir() && (to.is_dir() || std::fs::rename(from, to).is_err()) {
        std::fs::create_dir_all(to)?;
        entries(from)?.iter().try_for_each(|path| merge(path, &to.join(path.file_name().unwrap_or_default())))
    } else if from.is_file() && !to.exists() {
        // The workspace may be on another file system.
        std::fs::rename(from, to).or_else(|_| std::fs::copy(from, to).map(drop))
    } else {
        Ok(())
    }
}

/// Moves what a solver has made beside the links, such as its first `postProcessing`, into the case.
pub fn remove(workspace: &Path, case: &Path) -> io::Result<()> {
    if !folder(workspace).exists() {
        return Ok(());
    }
    let made = entries(&folder(workspace).join("links")).unwrap_or_default();
    for path in made.iter().filter(|path| !path.is_symlink() && !path.ends_with("system")) {
        merge(path, &case.join(path.file_name().unwrap_or_default()))?;
    }
    std::fs::remove_dir_all(folder(workspace))
}

/// How a solver is started on the stand-in.
pub struct Start {
    /// What stands before the solver.
    pub wrapper: Vec<String>,
    pub case: String,
}

pub fn make(workspace: &Path, case: &Path, time: &str, is_parallel: bool) -> io::Result<Start> {
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let [links, pipe, named] = ["links", "pipe", "case"].map(|name| folder(workspace).join(name));
    link_entries(case, &links, "system")?;
    link_entries(&case.join("system"), &links.join("system"), "controlDict")?;
    // OpenFOAM names some outputs after the case's folder.
    std::fs::create_dir(&named)?;
    let link = named.join(case.file_name().unwrap_or("case".as_ref()));
    symlink(&links, &link)?;

    let mut control =
        String::from("FoamFile { version 2.0; format ascii; class dictionary; object controlDict; }\n");
    let mut wrapper = Vec::new();
    if !is_parallel {
        rustix::fs::mkfifoat(CWD, &pipe, Mode::RUSR | Mode::WUSR)?;
        control += &format!("#include {:?}\n", text(&pipe));
        wrapper =
            ["sh", "-c", TURN_LINK, "sh", &text(case), &text(&link), &text(&pipe)].map(String::from).into();
    }
    let own = text(&case.join("system/controlDict"));
    control += &format!("#include {own:?}\n#inputMode merge\nstartFrom startTime;\nstartTime {time};\n");
    std::fs::write(links.join("system/controlDict"), control)?;
    Ok(Start { wrapper, case: text(&link) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use relume_host::testing::write;

    #[test]
    fn what_a_parallel_run_makes_in_the_stand_in_ends_up_in_the_case() {
        let root = tempfile::tempdir().unwrap();
        let (case, workspace) = (root.path().join("cavity"), root.path().join("work"));
        write(&case.join("system/controlDict"), "own");
        write(&case.join("processor0/0/U"), "first");
        let stand_in = PathBuf::from(make(&workspace, &case, "0.1", true).unwrap().case);
        write(&stand_in.join("processor0/0.2/U"), "second");
        write(&stand_in.join("postProcessing/probes/0.1/p"), "probed");
        write(&case.join("postProcessing/mine"), "mine");
        remove(&workspace, &case).unwrap();
        let files =
            ["system/controlDict", "processor0/0.2/U", "postProcessing/probes/0.1/p", "postProcessing/mine"];
        assert_eq!(
            files.map(|name| std::fs::read_to_string(case.join(name)).unwrap()),
            ["own", "second", "probed", "mine"]
        );
        assert!(!stand_in.exists());
    }
}
