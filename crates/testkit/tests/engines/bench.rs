//! A device's engines and memory, made once, and the two ways to run a case on them.

use std::ops::{ControlFlow, Range};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use disagg_core::Halt;
use disagg_core::planner::{Side, View, checksum, walk};
use disagg_core::schedule::Ticket;
use disagg_core::topology::RankId;
use disagg_memory::{Copied, CopyEngine, CopyJob, Device, End, EngineOptions, Region};
use disagg_testkit::cases::{Case, Move};
use disagg_testkit::oracle::{self, MARKER};
use fastrand::Rng;

pub const TIMEOUT: Duration = Duration::from_secs(30);
const ARENA_BYTES: u64 = 48 << 20;
/// Regions start as aligned as an allocation would, so that the layout alone decides the word width.
const ALIGNMENT: usize = 256;

pub struct Bench {
    pub device: Device,
    /// One as large as it likes, and one with a single thread or two SMs.
    pub engines: [CopyEngine; 2],
    source: Region,
    destination: Region,
    /// On the device and, for a GPU, in pinned host memory too.
    pub packed: Vec<Region>,
}

/// The ranks of one side, side by side in an arena.
pub struct Pools {
    pub whole: Region,
    ranks: Vec<Vec<Range<usize>>>,
}

impl Pools {
    fn new(arena: &Region, images: &[Vec<Vec<u8>>]) -> Self {
        let mut whole = vec![MARKER; ALIGNMENT];
        let mut append = |image: &Vec<u8>| {
            let start = whole.len();
            whole.extend(image);
            whole.resize((whole.len() + 1).next_multiple_of(ALIGNMENT), MARKER);
            start..start + image.len()
        };
        let ranks = images.iter().map(|rank| rank.iter().map(&mut append).collect()).collect();
        arena.write(0, &whole).unwrap();
        Self { whole: arena.slice(0..whole.len() as u64).unwrap(), ranks }
    }

    pub fn end(&self, rank: RankId, view: &Arc<View>) -> End {
        let regions = self.ranks[rank.0 as usize].iter();
        let regions = regions.map(|range| self.whole.slice(range.start as u64..range.end as u64).unwrap());
        End::Pages(regions.collect(), view.clone())
    }

    pub fn image(&self) -> Vec<u8> {
        oracle::read(std::slice::from_ref(&self.whole)).remove(0)
    }

    /// Checks every generation rank and the gaps between them, and leaves all blank again.
    fn check(&self, case: &Case) {
        let mut whole = self.image();
        for (rank, ranges) in (0..).map(RankId).zip(&self.ranks) {
            let images: Vec<_> = ranges.iter().map(|range| whole[range.clone()].to_vec()).collect();
            case.check(rank, &images).unwrap();
            ranges.iter().for_each(|range| whole[range.clone()].fill(MARKER));
        }
        assert!(whole.iter().all(|byte| *byte == MARKER), "a write fell outside the regions");
        self.whole.fill(MARKER).unwrap();
    }
}

impl Bench {
    pub fn new(device: Device) -> Self {
        let mut small = EngineOptions::default();
        small.threads = Some(1);
        small.max_sms = Some(2);
        let allocate = || match device {
            Device::Host => Region::allocate_private(ARENA_BYTES).unwrap(),
            _ => Region::allocate(device, ARENA_BYTES).unwrap(),
        };
        let pinned = || Region::allocate_private(ARENA_BYTES).unwrap().reachable_from(device).unwrap();
        Self {
            device,
            engines: [EngineOptions::default(), small]
                .map(|options| CopyEngine::new(device, options).unwrap()),
            source: allocate(),
            destination: allocate(),
            packed: [allocate()].into_iter().chain(device.is_gpu().then(pinned)).collect(),
        }
    }

    /// The prefilled context ranks, and the blank generation ranks.
    pub fn load(&self, case: &Case) -> [Pools; 2] {
        let senders: Vec<_> =
            (0..case.context.ranks.len() as u32).map(|rank| case.prefilled(RankId(rank))).collect();
        let receivers: Vec<_> =
            case.generation.ranks.iter().map(|rank| oracle::blank(rank, MARKER)).collect();
        [Pools::new(&self.source, &senders), Pools::new(&self.destination, &receivers)]
    }

    /// On each engine: from pages to pages, and then through chunks that are cut at multiples of `unit`.
    pub fn run(&self, case: &Case, unit: u64) {
        let [from, to] = self.load(case);
        let moves = case.moves();
        let (chunks, expected) = chunks(&from, &moves, unit);
        let source = |step: &Move| from.end(step.sender, &step.source);
        let destination = |step: &Move| to.end(step.receiver, &step.destination);
        let mut rest =
            chunks.iter().flat_map(|chunk| &expected[chunk.place.start as usize..chunk.place.end as usize]);
        for step in &moves {
            let mut sum = |(cell, row): (Range<u64>, usize)| {
                checksum(&Vec::from_iter(rest.by_ref().take(cell.count()).copied()), row)
            };
            assert!(
                step.source.cells().map(&mut sum).eq(checksums(&self.engines[0], source(step))),
                "wrong checksums"
            );
        }
        for engine in &self.engines {
            copy_all(
                engine,
                moves.iter().map(|step| (source(step), destination(step), 0..step.source.len())),
            );
            for step in &moves {
                assert_eq!(checksums(engine, source(step)), checksums(engine, destination(step)));
            }
            to.check(case);
            for arena in &self.packed {
                let buffer = [arena.slice(0..expected.len() as u64).unwrap()];
                let packed = |chunk: &Chunk| End::Packed(buffer[0].slice(chunk.place.clone()).unwrap());
                buffer[0].fill(MARKER).unwrap();
                copy_all(
                    engine,
                    chunks.iter().map(|chunk| (source(chunk.step), packed(chunk), chunk.range.clone())),
                );
                assert!(oracle::read(&buffer)[0] == expected, "gathered bytes are not in packed order");
                copy_all(
                    engine,
                    chunks.iter().map(|chunk| (packed(chunk), destination(chunk.step), chunk.range.clone())),
                );
                to.check(case);
            }
        }
    }
}

fn checksums(engine: &CopyEngine, pages: End) -> Vec<u32> {
    let End::Pages(regions, view) = pages else { panic!("no pages") };
    engine.checksums(&regions, &view, &Halt::default()).unwrap()
}

struct Chunk<'a> {
    step: &'a Move,
    /// Its part of the packed order.
    range: Range<u64>,
    /// Where it is gathered to.
    place: Range<u64>,
}

/// Cuts each move in up to three, and gives the image of all chunks with gaps between them.
fn chunks<'a>(from: &Pools, moves: &'a [Move], unit: u64) -> (Vec<Chunk<'a>>, Vec<u8>) {
    let mut rng = Rng::with_seed(unit);
    let whole = from.image();
    let mut chunks = Vec::new();
    let mut image = vec![MARKER; unit as usize];
    for step in moves {
        let len = step.source.len();
        let mut packed = Vec::<u8>::new();
        let _ = walk(Side::Pages(&step.source), Side::Packed, 0..len, |run| {
            let start = from.ranks[step.sender.0 as usize][run.from.region].start + run.from.offset as usize;
            packed.extend(&whole[start..][..run.len as usize]);
            ControlFlow::Continue(())
        });
        let mut cuts = [0, rng.u64(..=len) / unit * unit, rng.u64(..=len) / unit * unit, len];
        cuts.sort_unstable();
        for cut in cuts.windows(2).filter(|cut| cut[0] < cut[1]) {
            let start = image.len() as u64;
            image.extend(&packed[cut[0] as usize..cut[1] as usize]);
            chunks.push(Chunk { step, range: cut[0]..cut[1], place: start..image.len() as u64 });
            image.resize((image.len() + 1).next_multiple_of(unit as usize), MARKER);
        }
    }
    (chunks, image)
}

/// Submits all at once, which is more than an engine has threads or launches under way.
fn copy_all(engine: &CopyEngine, jobs: impl Iterator<Item = (End, End, Range<u64>)>) {
    let (sender, ends) = mpsc::channel();
    let mut count = 0;
    for (from, to, range) in jobs {
        let sender = sender.clone();
        let job =
            CopyJob::new(from, to, range, Halt::default()).unwrap().with_ticket(Ticket::numbered(count % 3));
        engine.submit(job, move |end| _ = sender.send(end));
        count += 1;
    }
    for _ in 0..count {
        assert_eq!(ends.recv_timeout(TIMEOUT), Ok(Ok(Copied::All)));
    }
}
