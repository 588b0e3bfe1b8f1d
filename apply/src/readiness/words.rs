//! Classifies the English words in condition types, reasons, phases and field names, so that the readiness of an
//! unknown custom resource can be guessed from names such as `ProvisioningSucceeded`.

/// What a name says about an object, if its condition or flag is true.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Meaning {
    /// The object does its job.
    Good,
    /// The object is switched on. That is good as a phase, but a healthy object may also be idle.
    Running,
    /// A necessary step is done, which is not enough for readiness.
    Milestone,
    /// The controller is at work, or somebody has stopped it.
    Busy,
    /// Something is wrong.
    Bad,
}

const MEANINGS: [(Meaning, &str); 5] = [
    (
        Meaning::Good,
        "accepted admitted applied attached available bound complete completed compliant configured connected \
         deployed done established exists finished green healthy installed issued latest normal ok operational \
         passed programmed promoted provisioned published ready reconciled stable succeeded success successful \
         successfully synced synchronized updated uptodate valid",
    ),
    (Meaning::Running, "active enabled listening live online replicating running serving streaming"),
    (
        Meaning::Milestone,
        "approved created found initialized reachable registered resolved scheduled validated verified",
    ),
    (
        Meaning::Busy,
        "creating deleting disabled hibernated initializing inprogress installing issuing migrating paused \
         pausing pending progress progressing provisioning queued reconciling remediating resizing restarting \
         restoring retrying rolling starting stopped stopping suspended terminating unknown updating upgrading \
         waiting",
    ),
    (
        Meaning::Bad,
        "aborted backoff blocked broken canceled cancelled conflict conflicted crash crashed degraded deleted \
         denied disconnected down err error errored errors exceeded expired fail failed failing failure failures \
         fallback fatal faulted forbidden inconclusive insufficient invalid lost mismatch missing offline orphan \
         orphaned outdated red rejected stalled stuck terminal terminated timeout violation warn yellow",
    ),
];

/// Words that negate the next known word, as in `NotAllReady` and `NoErrors`.
const NEGATIONS: &str = "no non not without";

/// Phrases that do not mean what their words do, each with a word to use instead. `news` has no meaning here.
const PHRASES: [(&str, &str); 6] = [
    ("up to date", "uptodate"),
    ("out of date", "outdated"),
    ("in sync", "synced"),
    ("out of sync", "unsynced"),
    ("update available", "news"),
    ("upgrade available", "news"),
];

/// Whether `table`, a list of words with spaces between them, has `word`.
pub(super) fn has(table: &str, word: &str) -> bool {
    table.split(' ').any(|entry| entry.eq_ignore_ascii_case(word))
}

/// The words of `APIServerReady`, `api_server_ready` or `example.com/api-server-ready`, in lower case. A message that
/// follows a comma or a colon is left out.
pub(super) fn split(name: &str) -> Vec<String> {
    let name = name.split([',', ':']).next().unwrap_or_default();
    let mut letters = name.rsplit('/').next().unwrap_or_default().chars().peekable();
    let (mut spaced, mut previous) = (String::new(), ' ');
    while let Some(letter) = letters.next() {
        let precedes_lower_case = letters.peek().is_some_and(|next| next.is_lowercase());
        if letter.is_uppercase() && (!previous.is_uppercase() || precedes_lower_case) {
            spaced.push(' ');
        }
        spaced.push(if letter.is_alphanumeric() { letter.to_ascii_lowercase() } else { ' ' });
        previous = letter;
    }
    spaced.split_whitespace().map(str::to_owned).collect()
}

/// The meaning of a name. The last known word decides, so `ProvisioningSucceeded` is good and `ReadyWithErrors` is bad.
/// What follows `to` or `for` is only a goal, as in `WaitingForPodsReady`.
pub(super) fn meaning(name: &str) -> Option<Meaning> {
    let words =
        PHRASES.iter().fold(split(name).join(" "), |words, (phrase, word)| words.replace(phrase, word));
    let (mut found, mut is_negated) = (None, false);
    for word in words.split(' ') {
        if found.is_some() && has("for to", word) {
            break;
        }
        is_negated |= has(NEGATIONS, word);
        let opposite = || word.strip_prefix("un").or(word.strip_prefix("in")).and_then(look_up).map(negate);
        found = match look_up(word).or_else(opposite) {
            None => found,
            Some(meaning) if std::mem::take(&mut is_negated) => Some(negate(meaning)),
            // As in `ErrorsFound` and `PartiallyReady`.
            Some(Meaning::Milestone) if found == Some(Meaning::Bad) => found,
            Some(_) if has(&words, "partially") => Some(Meaning::Bad),
            meaning => meaning,
        };
    }
    found
}

fn look_up(word: &str) -> Option<Meaning> {
    MEANINGS.iter().find(|(_, table)| has(table, word)).map(|(meaning, _)| *meaning)
}

fn negate(meaning: Meaning) -> Meaning {
    match meaning {
        Meaning::Good | Meaning::Milestone => Meaning::Bad,
        Meaning::Running => Meaning::Busy,
        Meaning::Busy | Meaning::Bad => Meaning::Milestone,
    }
}

/// Whether one of the words of `name` is in `table`.
pub(super) fn mentions(name: &str, table: &str) -> bool {
    split(name).iter().any(|word| has(table, word))
}

/// Whether the last word of `name` is in `table`.
pub(super) fn ends_in(name: &str, table: &str) -> bool {
    split(name).last().is_some_and(|word| has(table, word))
}
