//! The settings in a case's `system/controlDict`.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

const MOST_INCLUDES: u32 = 16;
/// A comment, a block of code, a string, a mark or a word.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"//[^\n]*|(?s:/\*.*?\*/|#\{.*?#\})|"(?:\\.|[^"\\])*"|[{};]|(?:\$\{[^}]*\}|[^\s{};"/]|/[^\s{};"/*])+"#)
        .expect("it is a valid pattern")
});

/// The entries that have one word as their value. That of a sub-dictionary is named like `outer/inner`.
#[derive(Debug, Default)]
pub struct ControlDict(BTreeMap<String, String>);

impl ControlDict {
    pub fn read(case: &Path) -> std::io::Result<Self> {
        let path = case.join("system/controlDict");
        let mut dictionary = Self::default();
        dictionary.add(&String::from_utf8_lossy(&std::fs::read(&path)?), (&path, case), &mut Vec::new(), 0);
        Ok(dictionary)
    }

    fn add(&mut self, text: &str, (path, case): (&Path, &Path), scope: &mut Vec<String>, depth: u32) {
        let is_comment = |token: &&str| token.starts_with("//") || token.starts_with("/*");
        let mut tokens = TOKEN.find_iter(text).map(|token| token.as_str()).filter(|token| !is_comment(token));
        let mut entry: Vec<&str> = Vec::new();
        while let Some(token) = tokens.next() {
            match token {
                "{" => scope.push(std::mem::take(&mut entry).join(" ")),
                "}" => drop((scope.pop(), std::mem::take(&mut entry))),
                ";" => self.set(scope, &std::mem::take(&mut entry)),
                "#include" | "#includeIfPresent" | "#sinclude" if entry.is_empty() => {
                    let case_name = case.to_string_lossy();
                    let name = tokens
                        .next()
                        .unwrap_or_default()
                        .trim_matches('"')
                        .replace("<system>", "<case>/system");
                    let name = ["<case>", "$FOAM_CASE", "${FOAM_CASE}"]
                        .iter()
                        .fold(name, |it, tag| it.replace(tag, &case_name));
                    let included = path.with_file_name("").join(name);
                    if let Some(bytes) = std::fs::read(&included).ok()
                        && depth < MOST_INCLUDES
                    {
                        self.add(&String::from_utf8_lossy(&bytes), (&included, case), scope, depth + 1);
                    }
                }
                // Other directives end with their line, and have one argument.
                _ if entry.is_empty() && token.starts_with('#') => drop(tokens.next()),
                _ => entry.push(token),
            }
        }
    }

    fn set(&mut self, scope: &[String], entry: &[&str]) {
        let Some((key, value)) = entry.split_first() else { return };
        let key = scope.iter().map(String::as_str).chain([*key]).collect::<Vec<_>>().join("/");
        let value = value.join(" ");
        let known = value.strip_prefix('$').and_then(|name| self.0.get(name.trim_matches(['{', '}', ':'])));
        self.0.insert(key, known.cloned().unwrap_or(value));
    }

    pub fn word(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    /// `None` too if OpenFOAM has to compute it.
    pub fn number(&self, key: &str) -> Option<f64> {
        self.word(key)?.parse().ok()
    }

    pub fn has_value(&self, value: &str) -> bool {
        self.0.values().any(|it| it == value)
    }

    pub fn starts_from_latest(&self) -> bool {
        self.word("startFrom").is_none_or(|word| word == "latestTime")
    }

    /// `None` if the solver adjusts it.
    pub fn fixed_time_step(&self) -> Option<f64> {
        let is_fixed =
            self.word("adjustTimeStep").is_none_or(|word| ["no", "off", "false", "0"].contains(&word));
        if is_fixed { self.number("deltaT") } else { None }
    }

    /// Such writes are counted from the attempt's start, so that they would all move after a save in between.
    pub fn writes_by_simulated_time(&self) -> bool {
        !self.word("writeControl").is_none_or(|word| ["timeStep", "clockTime", "cpuTime"].contains(&word))
    }

    /// Whether a run that ended with a save at this time and step had further to go.
    pub fn ends_after(&self, time: f64, index: u64) -> Option<bool> {
        let (left, interval) = (self.number("endTime")? - time, self.number("writeInterval")?);
        let step = self.number("deltaT")?;
        let next_write = match self.word("writeControl").unwrap_or("timeStep") {
            "timeStep" if !index.is_multiple_of(interval as u64) => Some(step),
            "timeStep" => self.fixed_time_step().map(|step| step * interval),
            _ => self.writes_by_simulated_time().then_some(interval),
        };
        Some(self.word("stopAt").is_none_or(|word| word == "endTime") && next_write? < left + step / 2.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use relume_host::testing::write;

    fn read(text: &str) -> ControlDict {
        let case = tempfile::tempdir().unwrap();
        write(&case.path().join("system/controlDict"), text);
        write(&case.path().join("system/shared"), "last 0.5;");
        ControlDict::read(case.path()).unwrap()
    }

    #[test]
    fn comments_includes_and_sub_dictionaries_do_not_mislead() {
        let control = read(
            "FoamFile { object controlDict; }\n#include \"shared\"\nstartFrom startTime;// latestTime;\n\
             /* deltaT 9; */ deltaT 0.005; endTime $last;\n\
             functions { #includeFunc mag(U)\n f { writeControl runTime; code #{ if (x) { y; #}; } }\nwriteInterval 20;",
        );
        assert!(!control.starts_from_latest() && !control.writes_by_simulated_time());
        assert_eq!([control.number("endTime"), control.fixed_time_step()], [Some(0.5), Some(0.005)]);
        assert_eq!(
            (control.word("functions/f/writeControl"), control.number("writeInterval")),
            (Some("runTime"), Some(20.0))
        );
    }

    #[test]
    fn a_last_save_before_the_end_is_no_shortfall_if_no_other_was_due() {
        let control = read("endTime 0.55; deltaT 0.005; writeControl timeStep; writeInterval 20;");
        let has_further = [(0.4, 80), (0.5, 100), (0.515, 103), (0.55, 110)]
            .map(|(t, n)| control.ends_after(t, n).unwrap());
        assert_eq!(has_further, [true, false, true, false]);
    }
}
