//! What Remuda aims for. Each target bounds one of its figures by a number, or by another of the same run.

use Unit::{
    Bytes, Connections, CpuSeconds, Megabytes, Microseconds, Milliseconds, PeakRssMb, Requests, Writes,
};
use serde::Serialize;

use crate::{
    programs::Contender::{self, ControllerRuntime, KubeRuntime, KubeRuntimeStripped, Remuda, Wrangler},
    results::{Figure, Results, Unit, markdown, number},
    scenarios::PARENTS,
    seeded::scaled,
};

const PEERS: &[Contender] = &[KubeRuntime, KubeRuntimeStripped, Wrangler, ControllerRuntime];
const KUBE: &[Contender] = &[KubeRuntime, KubeRuntimeStripped];

#[derive(Serialize)]
pub struct Verdict {
    figure: Figure,
    target: String,
    remuda: Option<f64>,
    /// Of the contenders that the target names and that ran, the one with the lowest figure.
    against: Option<Contender>,
    theirs: Option<f64>,
    ratio: Option<f64>,
    /// None if a figure was not measured.
    met: Option<bool>,
}

pub fn judge(results: &Results) -> Vec<Verdict> {
    let mut verdicts = Vec::new();
    let mut bound = |work: &str, unit, target: &str, limit: f64, others: &[Contender], their_work: &str| {
        let (figure, their_figure) = (Figure::new(work, unit), Figure::new(their_work, unit));
        let measured =
            others.iter().filter_map(|other| Some((*other, results.median(&their_figure, *other)?)));
        let (against, theirs) = measured.min_by(|a, b| a.1.total_cmp(&b.1)).unzip();
        let remuda = results.median(&figure, Remuda);
        let ratio = remuda.zip(theirs).map(|(ours, theirs)| ours / theirs);
        let met = ratio.map(|ratio| ratio <= limit);
        verdicts.push(Verdict { figure, target: target.into(), remuda, against, theirs, ratio, met });
    };
    let below = 1f64.next_down();

    bound("deployments", PeakRssMb, "at most 1/8.5 of the leanest peer's", 1.0 / 8.5, PEERS, "deployments");
    for work in ["relist", "updates"] {
        bound(
            work,
            PeakRssMb,
            "at most 1.3 times the fresh figure",
            1.3,
            &[Remuda],
            &format!("{work}/fresh"),
        );
    }
    bound("large/x10", PeakRssMb, "below any peer's for a tenth", below, PEERS, "deployments");
    bound("large/x10", CpuSeconds, "at most 11 times that for a tenth", 11.0, &[Remuda], "large/x1");
    bound("large/x100", CpuSeconds, "at most 12 times that for a tenth", 12.0, &[Remuda], "large/x10");
    bound("deployments", CpuSeconds, "at most half of any peer's", 0.5, PEERS, "deployments");
    bound("deployments", CpuSeconds, "at most 1/3 of wrangler's", 1.0 / 3.0, &[Wrangler], "deployments");
    bound("summary", PeakRssMb, "at most 1/5 of a bare reflector's", 0.2, &[KubeRuntimeStripped], "summary");
    bound("summary", CpuSeconds, "no more than a bare reflector's", 1.0, &[KubeRuntimeStripped], "summary");
    let phases = ["operator/first", "operator/restart", "operator/touch"];
    for (work, limit) in phases.into_iter().zip([1.0, 1.2, 1.0]) {
        bound(work, CpuSeconds, "at most 1/3 of wrangler's", 1.0 / 3.0, &[Wrangler], work);
        bound(work, CpuSeconds, "below kube-runtime's, always applying", below, &[KubeRuntime], work);
        let target = format!("at most {limit} times kube-runtime's, comparing first");
        bound(work, CpuSeconds, &target, limit, &[KubeRuntimeStripped], work);
    }
    bound("reads/get", Microseconds, "no slower than wrangler's", 1.0, &[Wrangler], "reads/get");
    for (form, limit) in [("whole", 1.5), ("stripped", 0.55)] {
        let (work, decode) = (format!("reads/get-cold-{form}"), format!("reads/decode-beside-{form}"));
        bound(
            &work,
            Microseconds,
            &format!("at most {limit} times a plain decode"),
            limit,
            &[Remuda],
            &decode,
        );
    }
    bound("reads/selector", Microseconds, "at most 1/100 of any peer's", 0.01, PEERS, "reads/selector");
    bound("reads/selector-cold", Microseconds, "at most 1/10 of any peer's", 0.1, PEERS, "reads/selector");
    bound("reads/list", Microseconds, "at most twice kube-runtime's", 2.0, KUBE, "reads/list");
    bound("latency/p99", Milliseconds, "within 10% of the best peer's", 1.1, PEERS, "latency/p99");
    for work in ["busy/resync/p99", "busy/relist/p99"] {
        bound(work, Milliseconds, "at most 3 times the idle figure", 3.0, &[Remuda], "busy/idle/p99");
    }
    bound("idle", Requests, "no more than client-go's", 1.0, &[Wrangler, ControllerRuntime], "idle");
    for kind in ["widgets", "deployments"] {
        for (part, unit) in [("/p50", Microseconds), ("/p99", Microseconds), ("", CpuSeconds)] {
            let work = format!("admission/{kind}{part}");
            bound(&work, unit, "lower than controller-runtime's", below, &[ControllerRuntime], &work);
        }
    }

    for (work, unit, limit) in [
        ("large/x100", PeakRssMb, 1100.0),
        ("summary/stripped", Megabytes, 25.0),
        ("tracked", Bytes, 200.0),
        ("handover", Milliseconds, 1000.0),
        ("handover/list-pages", Requests, 0.0),
        ("watches", Connections, 4.0),
    ] {
        let (figure, target) = (Figure::new(work, unit), format!("at most {limit}"));
        let remuda = results.median(&figure, Remuda);
        let met = remuda.map(|ours| ours <= limit);
        verdicts.push(Verdict { figure, target, remuda, against: None, theirs: None, ratio: None, met });
    }
    for (work, wanted) in phases.into_iter().zip([4 * scaled(PARENTS, results.scale()), 0, 0]) {
        let figure = Figure::new(work, Writes);
        let met =
            results.samples(&figure, Remuda).map(|all| all.iter().all(|writes| *writes == wanted as f64));
        let (target, remuda) = (format!("{wanted} in every repetition"), results.median(&figure, Remuda));
        verdicts.push(Verdict { figure, target, remuda, against: None, theirs: None, ratio: None, met });
    }
    verdicts
}

/// Leaves out the scenarios that Remuda did not run.
pub fn table(verdicts: &[Verdict]) -> String {
    let mut rows =
        vec![["Figure", "Target", "Remuda", "Against", "Ratio", "Result"].map(String::from).into()];
    for Verdict { figure, target, remuda, against, theirs, ratio, met } in verdicts {
        let Some(remuda) = remuda else { continue };
        let against = against.zip(*theirs).map(|(against, theirs)| format!("{} ({against})", number(theirs)));
        let result = met.map_or("not measured", |met| if met { "met" } else { "MISSED" });
        let [against, ratio] = [against, ratio.map(number)].map(|cell| cell.unwrap_or("-".into()));
        rows.push(vec![figure.to_string(), target.clone(), number(*remuda), against, ratio, result.into()]);
    }
    markdown(&rows)
}
