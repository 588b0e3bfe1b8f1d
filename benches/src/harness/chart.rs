//! Bar charts of the headline figures, as SVG.

use clap::ValueEnum;

use crate::{
    programs::Contender,
    results::{Figure, Results, Unit, number},
    scenarios::PARENTS,
    seeded::{DEPLOYMENTS, scaled},
};

const WIDTH: usize = 640;
const ROW: usize = 22;
const BARS_START: f64 = 170.0;
const LONGEST_BAR: f64 = 410.0;

pub fn draw(results: &Results) -> String {
    let [objects, parents] = [DEPLOYMENTS, PARENTS].map(|count| scaled(count, results.scale()));
    let panels = [
        (format!("Peak RSS of a cache of {objects} Deployments, MB"), "deployments", Unit::PeakRssMb),
        ("CPU to fill it, seconds".into(), "deployments", Unit::CpuSeconds),
        (
            format!("CPU to give {parents} parents 3 children and a status, seconds"),
            "operator/first",
            Unit::CpuSeconds,
        ),
        ("CPU to restart with nothing to do, seconds".into(), "operator/restart", Unit::CpuSeconds),
    ];
    let (mut shapes, mut y) = (Vec::new(), 0);
    for (title, work, unit) in panels {
        let median = |one: &Contender| Some((*one, results.median(&Figure::new(work, unit), *one)?));
        let bars: Vec<_> = Contender::value_variants().iter().filter_map(median).collect();
        let Some(largest) = bars.iter().map(|(_, value)| *value).reduce(f64::max) else { continue };
        y += ROW * 3 / 2;
        shapes.push(format!(r#"<text x="12" y="{y}" font-weight="bold">{title}</text>"#));
        for (contender, value) in bars {
            y += ROW;
            let (length, top) = (LONGEST_BAR * value / largest, y - 12);
            let (label, end) = (BARS_START - 8.0, BARS_START + length + 6.0);
            let colour = if contender == Contender::Remuda { "#c2571a" } else { "#9aa5b1" };
            shapes.extend([
                format!(r#"<text x="{label}" y="{y}" text-anchor="end">{contender}</text>"#),
                format!(
                    r#"<rect x="{BARS_START}" y="{top}" width="{length:.1}" height="15" fill="{colour}"/>"#
                ),
                format!(r#"<text x="{end:.1}" y="{y}">{}</text>"#, number(value)),
            ]);
        }
    }
    let (height, shapes) = (y + ROW, shapes.join("\n"));
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}">
<title>Remuda beside its peers; shorter is better</title>
<rect width="100%" height="100%" fill="white"/>
<g font-family="sans-serif" font-size="13" fill="#1f2933">
{shapes}
</g>
</svg>
"##
    )
}
