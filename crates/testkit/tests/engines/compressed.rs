//! Gathers that compress and scatters that expand, against the format's own functions.

use std::ops::Range;

use disagg_core::model::{DType, Model};
use disagg_core::wire::compression::{COMPRESSED_GROUP_BYTES, GROUP_BYTES, compress, compressed_len};
use disagg_core::{ErrorKind, Halt};
use disagg_memory::{Copied, CopyJob, End, Gathered, Region};
use disagg_testkit::cases::{Layout, for_each_seed};
use disagg_testkit::oracle::{MARKER, read};
use fastrand::Rng;
use futures_util::future::join_all;

use crate::bench::Bench;
use crate::case;

/// One request's pages, and a slot on the host for all of its packed order.
struct Scene {
    pages: End,
    pool: Region,
    slots: Region,
}

#[derive(Clone, Copy, PartialEq)]
enum Runs {
    /// Only a kernel moves them well, so a GPU converts their chunks whether it is vacant or not.
    Short,
    Long,
}

impl Scene {
    fn new(bench: &Bench, runs: Runs) -> Self {
        let model = Model::attention(2, 4, 32, DType::Bf16).unwrap();
        let layout = if runs == Runs::Short { Layout::nhd(4).per_layer() } else { Layout::hnd(256) };
        let case = case(&model, [("tp1", layout), ("tp2", Layout::hnd(256))], 768);
        let [from, _] = bench.load(&case);
        let step = case.moves().remove(0);
        let slots = bench.packed.last().unwrap().slice(0..step.source.len()).unwrap();
        Self { pages: from.end(step.sender, &step.source), pool: from.whole, slots }
    }

    fn len(&self) -> usize {
        self.slots.len() as usize
    }

    fn slot(&self, range: &Range<usize>) -> Region {
        self.slots.slice(range.start as u64..range.end as u64).unwrap()
    }

    fn bytes_in_slot(&self, range: &Range<usize>) -> Vec<u8> {
        read(&[self.slot(range)]).remove(0)
    }

    fn gather(&self, range: &Range<usize>) -> CopyJob {
        job(self.pages.clone(), End::Packed(self.slot(range)), range, Halt::default())
    }

    fn scatter(&self, range: &Range<usize>) -> CopyJob {
        job(End::Packed(self.slot(range)), self.pages.clone(), range, Halt::default())
    }

    /// Makes `values` the pages' packed order, and blanks the slots.
    fn fill(&self, bench: &Bench, values: &[u8]) {
        self.slots.write(0, values).unwrap();
        assert_eq!(run(bench.engines[0].copy_chunk(self.scatter(&(0..self.len())))), Ok(Copied::All));
        self.slots.fill(MARKER).unwrap();
    }

    fn packed_order(&self, bench: &Bench) -> Vec<u8> {
        let all = 0..self.len();
        assert_eq!(run(bench.engines[0].copy_chunk(self.gather(&all))), Ok(Copied::All));
        self.bytes_in_slot(&all)
    }
}

fn job(from: End, to: End, range: &Range<usize>, halt: Halt) -> CopyJob {
    CopyJob::new(from, to, range.start as u64..range.end as u64, halt).unwrap()
}

fn run<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(work)
}

/// A group with `escapes` exponents far below its largest.
fn group(random: &mut Rng, escapes: usize) -> Vec<u8> {
    let largest = random.u16(15..=255);
    let mut exponents = vec![largest];
    exponents.extend((0..escapes).map(|_| random.u16(..=largest - 15)));
    exponents.resize_with(GROUP_BYTES / 2, || random.u16(largest - 14..=largest));
    random.shuffle(&mut exponents);
    exponents
        .into_iter()
        .flat_map(|exponent| (exponent << 7 | random.u16(..) & 0x807F).to_le_bytes())
        .collect()
}

fn fitting_values(random: &mut Rng, len: usize) -> Vec<u8> {
    let mut values = Vec::new();
    while values.len() < len {
        let escapes = [0, 1, 31, random.usize(..31)][random.usize(..4)];
        values.extend(group(random, escapes));
    }
    values.truncate(len);
    values
}

fn compressed_form(values: &[u8]) -> Vec<u8> {
    let (groups, tail) = values.as_chunks();
    let mut form = Vec::new();
    for group in groups {
        let mut compressed = [0; COMPRESSED_GROUP_BYTES];
        assert!(compress(group, &mut compressed));
        form.extend(compressed);
    }
    [&form, tail].concat()
}

/// There are more chunks than one launch takes, and of any length.
pub fn compressed_chunks_have_the_wires_format_and_arrive_intact(bench: &Bench) {
    for runs in [Runs::Short, Runs::Long] {
        let scene = Scene::new(bench, runs);
        for_each_seed(2, |seed| {
            let mut random = Rng::with_seed(seed);
            let mut cuts = vec![0, 1, 2048, 4096, 6145, scene.len()];
            cuts.extend((0..40).map(|_| random.usize(6145..scene.len())));
            cuts.sort_unstable();
            cuts.dedup();
            let chunks = Vec::from_iter(cuts.windows(2).map(|cut| cut[0]..cut[1]));
            let values =
                Vec::from_iter(chunks.iter().flat_map(|chunk| fitting_values(&mut random, chunk.len())));
            for engine in &bench.engines {
                scene.fill(bench, &values);
                let gathered =
                    run(join_all(chunks.iter().map(|chunk| engine.gather_compressed(scene.gather(chunk)))));
                assert_eq!(gathered, vec![Ok(Gathered::Compressed); chunks.len()]);
                for chunk in &chunks {
                    let found = scene.bytes_in_slot(chunk);
                    let (form, rest) = found.split_at(compressed_len(chunk.len() as u64) as usize);
                    assert!(form == compressed_form(&values[chunk.clone()]), "{chunk:?}");
                    if bench.device.is_gpu() && runs == Runs::Short {
                        let has_crossed_bus = rest.iter().rev().skip(1).any(|byte| *byte != MARKER);
                        assert!(!has_crossed_bus, "the host has compressed {chunk:?}");
                    }
                }
                scene.pool.fill(MARKER).unwrap();
                let scattered =
                    run(join_all(chunks.iter().map(|chunk| engine.scatter_compressed(scene.scatter(chunk)))));
                assert_eq!(scattered, vec![Ok(Copied::All); chunks.len()]);
                assert!(scene.packed_order(bench) == values);
            }
        });
    }
}

pub fn a_chunk_that_does_not_fit_is_gathered_as_it_is(bench: &Bench) {
    let scene = Scene::new(bench, Runs::Short);
    let mut random = Rng::with_seed(1);
    let [spoilt, next] = [0..5 * GROUP_BYTES, 5 * GROUP_BYTES..8 * GROUP_BYTES];
    for (at, escapes) in [(0, 32), (4, 32), (2, 1023)] {
        let mut values = fitting_values(&mut random, scene.len());
        values[at * GROUP_BYTES..][..GROUP_BYTES].copy_from_slice(&group(&mut random, escapes));
        scene.fill(bench, &values);
        let gathers = [&spoilt, &next].map(|chunk| bench.engines[0].gather_compressed(scene.gather(chunk)));
        assert_eq!(run(join_all(gathers)), [Ok(Gathered::Plain(Copied::All)), Ok(Gathered::Compressed)]);
        assert!(scene.bytes_in_slot(&spoilt) == values[spoilt.clone()]);
    }
}

pub fn a_chunk_with_too_many_escapes_is_refused(bench: &Bench) {
    let scene = Scene::new(bench, Runs::Short);
    let chunk = 0..3 * GROUP_BYTES;
    // Each byte of 0xFF is two escapes.
    for bytes in [16, 512] {
        let mut form = compressed_form(&fitting_values(&mut Rng::with_seed(1), chunk.len()));
        form[2 * COMPRESSED_GROUP_BYTES + 1024..][..bytes].fill(0xFF);
        scene.slots.write(0, &form).unwrap();
        let scattered = run(bench.engines[0].scatter_compressed(scene.scatter(&chunk)));
        assert_eq!(scattered.map_err(|error| error.kind()), Err(ErrorKind::Protocol));
    }
}

pub fn a_halted_gather_compresses_nothing(bench: &Bench) {
    let scene = Scene::new(bench, Runs::Short);
    let all = 0..scene.len();
    scene.fill(bench, &fitting_values(&mut Rng::with_seed(1), scene.len()));
    let halt = Halt::default();
    halt.set();
    let gather = job(scene.pages.clone(), End::Packed(scene.slot(&all)), &all, halt);
    assert_eq!(run(bench.engines[0].gather_compressed(gather)), Ok(Gathered::Plain(Copied::Halted)));
    assert!(scene.bytes_in_slot(&(0..GROUP_BYTES)) == [MARKER; GROUP_BYTES]);
}
