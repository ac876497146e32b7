//! Fuzzes the parser that `PARSER` names, from its own seeds. `run.sh` starts it.

#![no_main]

use std::sync::LazyLock;

use relume_lab::parsers::{ALL, Parser};

static PARSER: LazyLock<&Parser> = LazyLock::new(|| {
    let name = std::env::var("PARSER").unwrap_or_default();
    ALL.iter().find(|parser| parser.name == name).expect("PARSER names one")
});

fn plant_seeds() {
    for (number, seed) in (PARSER.seeds)().into_iter().enumerate() {
        std::fs::write(format!("corpus/{}/seed-{number}", PARSER.name), seed)
            .expect("run.sh has made the folder");
    }
}

libfuzzer_sys::fuzz_target!(init: plant_seeds(), |bytes: &[u8]| {
    (PARSER.check)(bytes);
});
