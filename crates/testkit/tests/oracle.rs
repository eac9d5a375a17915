//! The oracle can fail, and says where.

use disagg_core::model::{DType, Model};
use disagg_core::planner::{Area, Wanted};
use disagg_core::topology::RankId;
use disagg_memory::{Device, Region};
use disagg_testkit::cases::{self, Blueprint, Case, Layout};
use disagg_testkit::oracle::{self, MARKER, Request, STALE};

const RANK: RankId = RankId(1);

/// The second of two ranks, as if 13 tokens had arrived of which it had 4. A slot is 256 bytes.
fn received() -> (Case, Request, Vec<Vec<u8>>) {
    let side = || Blueprint::new(&Model::attention(2, 4, 4, DType::Bf16).unwrap(), "tp2", Layout::hnd(4));
    let case = Case::new(side(), side(), &[Wanted { prompt_tokens: 13, cached_tokens: 6 }]);
    let rank = case.generation.rank(RANK);
    let request = case.transfers[0].generation[&RANK].clone();
    let mut images = oracle::blank(rank, MARKER);
    oracle::fill(rank, &request, &Area { tokens: 4..13, ..Area::ALL }, &mut images);
    case.check(RANK, &images).unwrap();
    (case, request, images)
}

fn slot(request: &Request, ordinal: usize) -> usize {
    request.pages.blocks()[0][ordinal].unwrap() as usize * 256
}

#[test]
fn a_flipped_byte_is_named_by_layer_role_head_and_token() {
    let (case, request, mut images) = received();
    images[0][slot(&request, 2) + 3 * 64 + 32 + 8 + 5] ^= 1;
    let wrong = case.check(RANK, &images).unwrap_err();
    assert!(wrong.contains("layer 1 value, head 3, token 9: byte 5 "), "{wrong}");
    oracle::check(case.generation.rank(RANK), &[request.unfinished()], &images).unwrap();
}

#[test]
fn a_change_to_any_byte_is_noticed_but_for_the_rest_of_a_wanted_block() {
    let (case, request, images) = received();
    for offset in 0..images[0].len() {
        let mut changed = images.clone();
        changed[0][offset] ^= 0x10;
        let past_the_prompt = offset / 256 * 256 == slot(&request, 3) && offset % 32 >= 8;
        assert_eq!(case.check(RANK, &changed).is_ok(), past_the_prompt, "byte {offset}");
    }
}

#[test]
fn a_stray_write_is_named_by_its_page() {
    let (case, request, mut images) = received();
    let free = (0..).find(|page| (1..4).all(|ordinal| slot(&request, ordinal) != page * 256)).unwrap();
    images[0][free * 256 + 64 + 16] = STALE;
    let wrong = case.check(RANK, &images).unwrap_err();
    assert!(wrong.contains("stray write"), "{wrong}");
    assert!(wrong.ends_with(&format!("layer 0 value, head 2, token 2 of page {free}")), "{wrong}");
}

#[test]
fn swapped_blocks_and_another_requests_bytes_are_wrong() {
    let (case, request, images) = received();
    let mut swapped = images.clone();
    (0..256).for_each(|byte| swapped[0].swap(slot(&request, 1) + byte, slot(&request, 2) + byte));
    assert!(case.check(RANK, &swapped).is_err());
    let other = Request::new(request.id + 1, request.pages).wanting(request.wanted);
    assert!(oracle::check(case.generation.rank(RANK), &[other], &images).is_err());
}

fn regions_are_filled_slice_by_slice_like_images(device: Device) {
    let arena = Region::allocate(device, cases::MAX_REGIONS as u64 * cases::MAX_REGION_BYTES).unwrap();
    cases::for_each(20, |case| {
        let sender = *case.transfers[0].context.keys().next().unwrap();
        let rank = case.context.rank(sender);
        let starts = (0..).step_by(cases::MAX_REGION_BYTES as usize);
        let regions =
            starts.zip(rank.region_bytes()).map(|(start, len)| arena.slice(start..start + len).unwrap());
        let regions: Vec<_> = regions.collect();
        oracle::write(&oracle::blank(rank, STALE), &regions);
        for transfer in case.transfers.iter().filter(|transfer| transfer.context.contains_key(&sender)) {
            for area in &transfer.slices {
                oracle::fill_regions(rank, &transfer.context[&sender], area, &regions);
            }
        }
        assert!(oracle::read(&regions) == case.prefilled(sender));
    });
}

#[test]
fn host_regions_are_filled_slice_by_slice_like_images() {
    regions_are_filled_slice_by_slice_like_images(Device::Host);
}

#[test]
fn gpu_regions_are_filled_slice_by_slice_like_images() {
    if let Some(device) = disagg_testkit::gpu() {
        regions_are_filled_slice_by_slice_like_images(device);
    }
}
