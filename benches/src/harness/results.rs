//! The samples of a run, their medians, and their forms as a table and as JSON.

use std::{collections::BTreeMap, fmt};

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;
use serde_json::json;

use crate::{process::Usage, programs::Contender, targets::Verdict};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Unit {
    PeakRssMb,
    CpuSeconds,
    Writes,
    Requests,
    Connections,
    Bytes,
    Megabytes,
    Milliseconds,
    Microseconds,
}

#[derive(Clone, PartialEq, Serialize)]
pub struct Figure {
    work: String,
    unit: Unit,
}

impl Figure {
    pub fn new(work: &str, unit: Unit) -> Self {
        Self { work: work.into(), unit }
    }

    pub fn usage(work: &str, usage: Usage) -> Vec<(Self, f64)> {
        vec![
            (Self::new(work, Unit::PeakRssMb), usage.peak_rss),
            (Self::new(work, Unit::CpuSeconds), usage.cpu),
        ]
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = match self.unit {
            Unit::PeakRssMb => "peak RSS MB",
            Unit::CpuSeconds => "CPU s",
            Unit::Writes => "writes",
            Unit::Requests => "requests",
            Unit::Connections => "connections",
            Unit::Bytes => "bytes",
            Unit::Megabytes => "MB",
            Unit::Milliseconds => "ms",
            Unit::Microseconds => "µs",
        };
        write!(f, "{}, {unit}", self.work)
    }
}

#[derive(Serialize)]
struct Setting {
    scale: f64,
    repetitions: u16,
    optimized: bool,
    processor: String,
    cores: usize,
    versions: BTreeMap<String, String>,
}

pub struct Results {
    setting: Setting,
    /// In the order of measuring.
    samples: Vec<(Figure, BTreeMap<Contender, Vec<f64>>)>,
    pub failures: Vec<String>,
}

impl Results {
    pub fn new(scale: f64, repetitions: u16, versions: BTreeMap<String, String>) -> Self {
        let processors = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let setting = Setting {
            scale,
            repetitions,
            optimized: !cfg!(debug_assertions),
            processor: model.map_or(std::env::consts::ARCH, |(_, model)| model).into(),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            versions,
        };
        Self { setting, samples: Vec::new(), failures: Vec::new() }
    }

    pub fn scale(&self) -> f64 {
        self.setting.scale
    }

    pub fn add(&mut self, contender: Contender, figures: Vec<(Figure, f64)>) {
        for (figure, value) in figures {
            eprintln!("  {contender:22}{figure}: {}", number(value));
            match self.samples.iter_mut().find(|(known, _)| *known == figure) {
                Some((_, samples)) => samples.entry(contender).or_default().push(value),
                None => self.samples.push((figure, [(contender, vec![value])].into())),
            }
        }
    }

    pub fn fail(&mut self, failure: String) {
        eprintln!("  FAILED {failure}");
        self.failures.push(failure);
    }

    pub fn samples(&self, figure: &Figure, contender: Contender) -> Option<&[f64]> {
        Some(self.samples.iter().find(|(known, _)| known == figure)?.1.get(&contender)?)
    }

    pub fn median(&self, figure: &Figure, contender: Contender) -> Option<f64> {
        self.samples(figure, contender).map(median)
    }

    pub fn table(&self) -> String {
        let Setting { scale, repetitions, optimized, processor, cores, versions } = &self.setting;
        let versions: Vec<_> = versions.iter().map(|(name, version)| format!("{name} {version}")).collect();
        let mut text =
            format!("\nMedians of {repetitions} on {cores} cores of {processor}\n{}\n", versions.join(", "));
        if *scale != 1.0 || !optimized {
            let build = if *optimized { "release" } else { "debug" };
            text +=
                &format!("This is a {build} build at scale {scale}. The targets are for release, at 1.\n");
        }
        let contenders = Contender::value_variants();
        let mut rows =
            vec![["Figure".into()].into_iter().chain(contenders.iter().map(Contender::to_string)).collect()];
        for (figure, _) in &self.samples {
            let medians = contenders.iter().map(|one| self.median(figure, *one).map_or("-".into(), number));
            rows.push([figure.to_string()].into_iter().chain(medians).collect());
        }
        format!("{text}\n{}", markdown(&rows))
    }

    pub fn json(&self, verdicts: &[Verdict]) -> Result<String> {
        let figures = self.samples.iter().map(|(Figure { work, unit }, samples)| {
            let medians: BTreeMap<_, _> =
                samples.iter().map(|(one, samples)| (one, median(samples))).collect();
            json!({ "work": work, "unit": unit, "medians": medians, "samples": samples })
        });
        Ok(serde_json::to_string_pretty(&json!({
            "setting": self.setting,
            "figures": figures.collect::<Vec<_>>(),
            "targets": verdicts,
            "failures": self.failures,
        }))?)
    }
}

fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

/// Three significant digits, or all of a larger or a whole number.
pub fn number(value: f64) -> String {
    let decimals = if value.fract() == 0.0 { 0.0 } else { (2.0 - value.log10().floor()).clamp(0.0, 9.0) };
    format!("{value:.*}", decimals as usize)
}

/// A table whose columns line up. The first row is its head.
pub fn markdown(rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or_default();
    let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
    let padded = |row: &Vec<String>| {
        line(row.iter().enumerate().map(|(i, cell)| format!("{cell:width$}", width = width(i))).collect())
    };
    let mut lines: Vec<_> = rows.iter().map(padded).collect();
    lines.insert(1, line((0..rows[0].len()).map(|column| "-".repeat(width(column))).collect()));
    lines.concat()
}
