//! CP2K's preprocessor: `@SET`, `@INCLUDE`, `@IF` and variables. Its other directives are left for CP2K.

use std::collections::BTreeMap;
use std::path::Path;

use crate::applications::Refusal;

const MOST_INCLUDES: usize = 32;

pub struct Preprocessor<'a> {
    /// Included files are found from the working directory.
    pub folder: &'a Path,
    /// By their names in upper case.
    pub variables: BTreeMap<String, String>,
}

fn is_true(condition: &str) -> bool {
    let are_equal = |(left, right): (&str, &str)| {
        left.rsplit('(').next().map(str::trim) == right.split(')').next().map(str::trim)
    };
    match (condition.split_once("=="), condition.split_once("/=")) {
        (Some(sides), _) => are_equal(sides),
        (_, Some(sides)) => !are_equal(sides),
        _ => !["", "0"].contains(&condition),
    }
}

/// A line's first word in upper case, and the rest.
fn split_directive(line: &str) -> (String, &str) {
    let (word, rest) = line.trim().split_once(char::is_whitespace).unwrap_or((line.trim(), ""));
    (word.to_ascii_uppercase(), rest.trim())
}

impl Preprocessor<'_> {
    /// The lines that CP2K's parser gets from a file, or what is wrong.
    pub fn lines(&mut self, name: &str, depth: usize) -> Result<Vec<String>, Refusal> {
        if depth > MOST_INCLUDES {
            return Err(Refusal(format!("{name} includes itself")));
        }
        let bytes = std::fs::read(self.folder.join(name))
            .map_err(|cause| Refusal(format!("cannot read {name:?}: {cause}")))?;
        let (mut lines, mut is_skipping) = (Vec::new(), false);
        for (written, number) in String::from_utf8_lossy(&bytes).lines().zip(1..) {
            if is_skipping {
                is_skipping = split_directive(written).0 != "@ENDIF";
                continue;
            }
            let line = self
                .expand(written)
                .map_err(|problem| Refusal(format!("{name}, line {number}: {problem}")))?;
            let (directive, rest) = split_directive(&line);
            match directive.as_str() {
                "@SET" => {
                    let (variable, value) = split_directive(rest);
                    self.variables.insert(variable, value.to_owned());
                }
                "@INCLUDE" => {
                    lines.extend(self.lines(rest.split(['"', '\'']).nth(1).unwrap_or(rest), depth + 1)?)
                }
                "@IF" => is_skipping = !is_true(rest),
                "@ENDIF" => {}
                _ => lines.push(line),
            }
        }
        Ok(lines)
    }

    /// `${NAME}`, `${NAME-default}`, and `$NAME`, which runs to the next blank.
    fn expand(&self, line: &str) -> Result<String, Refusal> {
        let (mut expanded, mut rest) = (String::new(), line);
        while let Some((before, after)) =
            rest.split_once('$').filter(|(before, _)| !before.contains(['#', '!']))
        {
            let (name, default, after) = match after.strip_prefix('{') {
                Some(braced) => {
                    let (inner, after) =
                        braced.split_once('}').ok_or_else(|| Refusal("`${` is not closed".into()))?;
                    inner
                        .split_once('-')
                        .map_or((inner, None, after), |(name, default)| (name, Some(default), after))
                }
                None => {
                    let (name, after) =
                        after.split_at(after.find(char::is_whitespace).unwrap_or(after.len()));
                    (name, None, after)
                }
            };
            let value = self.variables.get(&name.to_ascii_uppercase()).map(String::as_str).or(default);
            expanded += before;
            expanded += value.ok_or_else(|| Refusal(format!("the variable {name} is not set")))?;
            rest = after;
        }
        Ok(expanded + rest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use relume_host::testing::write;

    #[test]
    fn variables_conditions_and_includes_are_worked_out() {
        let folder = tempfile::tempdir().unwrap();
        let text = "@set n 5\n@IF ( ${N} == 5 )\nA $n # $unset\n@ENDIF\n@if ${off-0}\nB $unset\n@endif\n@INCLUDE 'p${n}'\n";
        write(&folder.path().join("main"), text);
        write(&folder.path().join("p5"), "C x${n}y\n@XCTYPE PBE");
        write(&folder.path().join("loop"), "@INCLUDE loop");
        write(&folder.path().join("bad"), "\n${unset}");
        let mut preprocessor = Preprocessor { folder: folder.path(), variables: BTreeMap::new() };
        assert_eq!(preprocessor.lines("main", 0).unwrap(), ["A 5 # $unset", "C x5y", "@XCTYPE PBE"]);
        assert_eq!(preprocessor.lines("loop", 0).unwrap_err().0, "loop includes itself");
        assert_eq!(preprocessor.lines("bad", 0).unwrap_err().0, "bad, line 2: the variable unset is not set");
    }
}
