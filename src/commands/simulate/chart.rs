//! A simulator's result as bars, in SVG. All its text is relume's own.

/// One figure, for each policy: its value, and that in words.
pub struct Panel {
    pub title: &'static str,
    pub bars: Vec<(f64, String)>,
}

const LABELS: usize = 150;
const PANEL: usize = 290;
const LONGEST_BAR: f64 = 190.0;
const ROW: usize = 28;

/// The policy that is `marked` stands out.
pub fn svg(names: &[&str], marked: &str, panels: &[Panel]) -> String {
    let (width, height) = (LABELS + PANEL * panels.len(), ROW * (names.len() + 2));
    let top = |row: usize| ROW * (row + 1) + 12;
    let mut parts = vec![format!(r##"<rect width="{width}" height="{height}" fill="#fff"/>"##)];
    for (row, name) in names.iter().enumerate() {
        parts.push(format!(
            r#"<text x="{}" y="{}" text-anchor="end">{name}</text>"#,
            LABELS - 12,
            top(row) + 14
        ));
    }
    for (column, Panel { title, bars }) in panels.iter().enumerate() {
        let (left, most) =
            (LABELS + PANEL * column, bars.iter().fold(f64::MIN_POSITIVE, |most, bar| most.max(bar.0)));
        parts.push(format!(r#"<text x="{left}" y="26" font-weight="bold">{title}</text>"#));
        for (row, (value, words)) in bars.iter().enumerate() {
            let (length, fill) = (
                (LONGEST_BAR * value / most).max(1.0),
                if names[row] == marked { "#1f6feb" } else { "#9aa4b0" },
            );
            parts.push(format!(
                r#"<rect x="{left}" y="{}" width="{length:.1}" height="19" fill="{fill}"/>"#,
                top(row)
            ));
            parts.push(format!(
                r#"<text x="{:.1}" y="{}">{words}</text>"#,
                left as f64 + length + 6.0,
                top(row) + 14
            ));
        }
    }
    let size = format!(r#"width="{width}" height="{height}" viewBox="0 0 {width} {height}""#);
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" {size} font-family=\"sans-serif\" font-size=\"14\">\n{}\n</svg>\n",
        parts.join("\n")
    )
}
