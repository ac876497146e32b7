//! The shape of the source.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

fn sources(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_)
            if path.extension().is_some_and(|it| it == "rs") && !path.to_string_lossy().contains("tests") =>
        {
            vec![path.to_owned()]
        }
        Err(_) => Vec::new(),
    }
}

/// Each pair is a top-level module of the crate, and a name that its code has after `crate::`.
fn imports(root: &Path) -> BTreeSet<(String, String)> {
    let mut imports = BTreeSet::new();
    for module in root.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let name = module.file_stem().unwrap().to_str().unwrap();
        for file in sources(&module) {
            let text = std::fs::read_to_string(file).unwrap();
            let code = text
                .lines()
                .take_while(|line| *line != "mod tests {")
                .filter(|it| !it.trim().starts_with("//"));
            for path in code.flat_map(|line| line.split("crate::").skip(1)) {
                let names = path.strip_prefix('{').map_or(vec![path], |list| list.split(", ").collect());
                let first_words =
                    names.iter().filter_map(|it| it.split(|c: char| !c.is_alphanumeric() && c != '_').next());
                imports.extend(first_words.map(|other| (name.to_owned(), other.to_owned())));
            }
        }
    }
    imports
}

#[test]
fn no_two_modules_of_a_crate_import_each_other() {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR"));
    let members = repository.read_dir().unwrap().map(|entry| entry.unwrap().path().join("src"));
    let crates: Vec<_> =
        members.chain([repository.join("src")]).filter(|it| it.is_dir()).map(|it| imports(&it)).collect();
    let pairs = || crates.iter().flat_map(|imports| imports.iter().map(move |pair| (imports, pair)));
    assert!(pairs().any(|(_, (from, to))| from == "shell" && to == "supervisor"));
    let mutual =
        pairs().filter(|(imports, (from, to))| from < to && imports.contains(&(to.clone(), from.clone())));
    assert_eq!(mutual.map(|(_, pair)| pair).collect::<Vec<_>>(), [] as [&(String, String); 0]);
}
