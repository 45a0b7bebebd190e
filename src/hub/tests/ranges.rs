//! Downloading a file in parallel ranges.

use std::fs;
use std::sync::Barrier;

use serde_json::json;

use super::download::{content, offsets, one_file};
use super::mock::{Fault, Mock, put, sha256};

const STARTS: [usize; 5] = [0, 10_000, 20_000, 30_000, 40_000];

pub fn in_five_ranges() -> Mock {
    let mut mock = one_file();
    mock.settings.request_bytes = 10_000;
    mock
}

pub fn sorted_offsets(mock: &Mock) -> Vec<usize> {
    let mut offsets = offsets(mock);
    offsets.sort_unstable();
    offsets
}

/// Pulls the file, and checks that its blob is right and is all that is left.
#[track_caller]
fn pull(mock: &Mock) {
    assert!(fs::read(mock.pull()).unwrap() == content(0));
    assert_eq!(fs::read_dir(mock.in_cache("blobs")).unwrap().count(), 1);
}

fn leave(mock: &Mock, suffix: &str, bytes: &[u8]) {
    put(&mock.in_cache(&format!("blobs/{}.{suffix}", sha256(&content(0)))), bytes);
}

#[test]
fn all_ranges_are_under_way_at_once() {
    let mock = in_five_ranges();
    // The mock sends no range's body until all five have been asked for.
    mock.state().meeting = Some(Barrier::new(5).into());
    mock.state().faults = [Fault::Meet; 5].into();
    pull(&mock);
    assert_eq!(sorted_offsets(&mock), STARTS);
}

#[test]
fn the_hub_is_asked_again_only_when_the_storage_s_url_expires() {
    for (expires_after, expected) in [(None, 1), (Some(3), 2)] {
        let mut mock = in_five_ranges();
        mock.settings.connections = 1;
        mock.state().expires_after = expires_after;
        pull(&mock);
        assert_eq!(offsets(&mock), STARTS);
        let redirects = mock.state().requests.iter().filter(|each| each.target.contains("/resolve/")).count();
        assert_eq!(redirects, 1 + expected, "one is for the header");
    }
}

#[test]
fn a_server_that_ignores_ranges_sends_the_file_in_one_stream() {
    for connections in [1, 8] {
        let mut mock = in_five_ranges();
        mock.settings.connections = connections;
        mock.state().faults = [Fault::IgnoreRange; 50].into();
        pull(&mock);
        assert!(offsets(&mock).len() <= connections, "{:?}", offsets(&mock));
    }
}

#[test]
fn each_range_resumes_on_its_own() {
    let mock = in_five_ranges();
    mock.state().faults_at = [(0, Fault::DropAfter(5)), (30_000, Fault::DropAfter(9_999))].into();
    pull(&mock);
    assert_eq!(sorted_offsets(&mock), [0, 5, 10_000, 20_000, 30_000, 39_999, 40_000]);
}

#[test]
fn a_range_that_keeps_failing_is_all_that_the_next_pull_asks_for() {
    let mock = in_five_ranges();
    mock.state().faults_at = [(20_000, Fault::Status(503))].into();
    mock.assert_refused("will then resume");
    let in_order = mock.in_cache(&format!("blobs/{}.incomplete", sha256(&content(0))));
    assert!(!in_order.exists(), "another program would take the hole for content");
    mock.state().faults_at.clear();
    mock.state().transfers.clear();
    pull(&mock);
    assert_eq!(offsets(&mock), [20_000]);
}

#[test]
fn a_refused_or_damaged_range_fails_the_download() {
    for (fault, expected) in [(Fault::Status(404), "answered 404"), (Fault::Corrupt, "wrong checksum")] {
        let mock = in_five_ranges();
        mock.state().faults_at = [(40_000, fault)].into();
        mock.assert_refused(expected);
        assert_eq!(mock.cached(), None);
    }
}

#[test]
fn a_download_that_was_begun_in_order_goes_on_in_parallel() {
    let mock = in_five_ranges();
    leave(&mock, "incomplete", &content(0)[..25_000]);
    pull(&mock);
    assert_eq!(sorted_offsets(&mock), [25_000, 35_000, 45_000]);
}

#[test]
fn a_list_of_holes_that_does_not_fit_its_file_is_not_believed() {
    let lists = [
        json!("garbled"),
        json!([30_000..40_000, 0..10]),
        json!([{ "start": 9, "end": 1 }]),
        json!([{ "start": 20_000, "end": 60_000 }]),
        json!([{ "start": 30_000, "end": 50_000 }]),
    ];
    for list in lists {
        let mock = in_five_ranges();
        leave(&mock, "sparse.incomplete", &content(0)[..25_000]);
        leave(&mock, "sparse.json", list.to_string().as_bytes());
        pull(&mock);
        assert_eq!(sorted_offsets(&mock), STARTS, "{list}");
    }
}
