//! Gathers the units of a file, of the file that it shares with others, and of its split units.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use gimli::{Dwarf, DwarfPackage, LittleEndian, SectionId, Unit, UnitHeader, UnitType};
use object::Object;

use super::{DebugInfo, Id, Index, LazyUnit, Part, Reader};
use crate::native::elf::{Elf, Image, Section, Storage, debug_file};
use crate::target::Root;

const SECTIONS: [SectionId; 14] = {
    use SectionId::*;
    [
        DebugInfo,
        DebugLoc,
        DebugLocLists,
        DebugAbbrev,
        DebugAddr,
        DebugLine,
        DebugLineStr,
        DebugRanges,
        DebugRngLists,
        DebugStr,
        DebugStrOffsets,
        DebugTypes,
        DebugCuIndex,
        DebugTuIndex,
    ]
};

struct Loader<'a, 'l> {
    info: DebugInfo<'a>,
    next_id: Id,
    /// Of the program or library.
    path: &'l Path,
    root: &'l Root,
    storage: &'a Storage,
}

impl<'a> DebugInfo<'a> {
    /// None if the file has none.
    pub fn load(image: &Image<'a>, path: &Path, root: &Root, storage: &'a Storage) -> Result<Option<Self>> {
        let elf = image.debug_elf.as_ref().unwrap_or(&image.elf);
        if !elf.has_debug_symbols() {
            return Ok(None);
        }
        let mut loader = Loader { info: Self::default(), next_id: 0, path, root, storage };
        let loaded = loader.add_main(elf).and_then(|()| Index::new(&loader.info));
        loader.info.index =
            loaded.with_context(|| format!("cannot read the debug information of {}", image.name))?;
        Ok(Some(loader.info))
    }
}

struct Sections<'a>(Vec<Section<'a>>);

impl<'a> Sections<'a> {
    fn of(elf: &Elf<'a>, is_split: bool, storage: &'a Storage) -> Result<Self> {
        let names = SECTIONS.map(|id| if is_split { id.dwo_name().unwrap_or(id.name()) } else { id.name() });
        storage.sections(elf, &names).map(Self)
    }

    fn reader(&self, id: SectionId) -> gimli::Result<Reader<'a>> {
        let position = SECTIONS.iter().position(|&known| known == id);
        Ok(Reader::new(position.map_or(&[], |position| self.0[position].bytes), LittleEndian))
    }

    fn part(&self, dwarf: Dwarf<Reader<'a>>) -> Part<'a> {
        Part { dwarf: dwarf.into(), entries: self.0[0], location_lists: [self.0[1].bytes, self.0[2].bytes] }
    }
}

impl<'a> Loader<'a, '_> {
    fn add_main(&mut self, elf: &Elf<'a>) -> Result<()> {
        let sections = Sections::of(elf, false, self.storage)?;
        let mut dwarf = Dwarf::load(|id| sections.reader(id))?;
        if let Some(link) = elf.gnu_debugaltlink()? {
            let Some(elf) = debug_file::shared(link, self.path, self.root, self.storage) else {
                self.info.missing.push(String::from_utf8_lossy(link.0).into());
                return Ok(());
            };
            let shared = Sections::of(&elf, false, self.storage)?;
            let part = shared.part(Dwarf::load(|id| shared.reader(id))?);
            (dwarf.sup, self.info.shared_base) = (Some(part.dwarf.clone()), Some(self.next_id));
            self.add_units(&part.into(), None)?;
        }
        let (main, first) = (Arc::new(sections.part(dwarf)), self.info.units.len());
        self.add_units(&main, None)?;
        // Before DWARF 5, only its attributes tell a skeleton, and it needs the table of addresses.
        let has_addresses = !sections.reader(SectionId::DebugAddr)?.is_empty();
        let may_be_skeleton = |header: &UnitHeader<_>| {
            matches!(header.type_(), UnitType::Skeleton(_)) || header.version() < 5 && has_addresses
        };
        let is_skeleton = |unit: &mut LazyUnit<'a>| {
            may_be_skeleton(&unit.header) && unit.parse().is_ok_and(|unit| unit.dwo_id.is_some())
        };
        let skeletons: Vec<_> = self.info.units.extract_if(first.., is_skeleton).collect();
        let package = if skeletons.is_empty() { None } else { self.package()? };
        skeletons.iter().try_for_each(|skeleton| self.add_split(&main, skeleton.parse()?, package.as_ref()))
    }

    /// The `.dwp` file beside the program, which holds all of its split units.
    fn package(&self) -> Result<Option<DwarfPackage<Reader<'a>>>> {
        let Some(elf) = self.open(&self.path.with_added_extension("dwp")) else { return Ok(None) };
        let sections = Sections::of(&elf, true, self.storage)?;
        Ok(Some(DwarfPackage::load(|id| sections.reader(id), Reader::new(&[], LittleEndian))?))
    }

    fn open(&self, path: &Path) -> Option<Elf<'a>> {
        self.storage.parse(&self.root.open(path).ok()?)
    }

    fn add_split(
        &mut self,
        main: &Arc<Part<'a>>,
        skeleton: Unit<Reader<'a>>,
        package: Option<&DwarfPackage<Reader<'a>>>,
    ) -> Result<()> {
        if let Some(dwarf) =
            package.zip(skeleton.dwo_id).and_then(|(package, id)| package.find_cu(id, &main.dwarf).ok()?)
        {
            let part = Part { dwarf: dwarf.into(), entries: Section::default(), location_lists: [&[]; 2] };
            return self.add_units(&part.into(), Some(Box::new((main.clone(), skeleton))));
        }
        let as_path = |text: Reader<'a>| Path::new(OsStr::from_bytes(text.slice()));
        let name = as_path(
            main.dwarf.attr_string(&skeleton, skeleton.dwo_name()?.context("a split unit has no name")?)?,
        );
        let as_built = skeleton.comp_dir.map_or(Path::new("/"), as_path).join(name);
        let beside =
            [self.path.with_file_name(name), self.path.with_file_name(name.file_name().unwrap_or_default())];
        for elf in [as_built].iter().chain(&beside).filter_map(|path| self.open(path)).collect::<Vec<_>>() {
            let sections = Sections::of(&elf, true, self.storage)?;
            let mut dwarf = Dwarf::load(|id| sections.reader(id))?;
            dwarf.make_dwo(&main.dwarf);
            if dwarf
                .units()
                .flatten()
                .any(|header| dwarf.unit(header).is_ok_and(|unit| unit.dwo_id == skeleton.dwo_id))
            {
                return self
                    .add_units(&sections.part(dwarf).into(), Some(Box::new((main.clone(), skeleton))));
            }
        }
        self.info.missing.push(name.display().to_string());
        Ok(())
    }

    fn add_units(
        &mut self,
        part: &Arc<Part<'a>>,
        mut skeleton: Option<Box<(Arc<Part<'a>>, Unit<Reader<'a>>)>>,
    ) -> Result<()> {
        let sections: [Vec<_>; 2] = [
            part.dwarf.units().collect::<Result<_, _>>()?,
            part.dwarf.type_units().collect::<Result<_, _>>()?,
        ];
        part.entries.release();
        for headers in sections {
            let (base, length) = (
                self.next_id,
                headers.last().map_or(0, |last| last.offset().0 + last.length_including_self()),
            );
            self.next_id = Id::try_from(base as usize + length).context("it is larger than 4 GiB")?;
            for header in headers {
                let mut unit =
                    LazyUnit { part: part.clone(), header, base, skeleton: None, parsed: OnceLock::new() };
                match header.type_() {
                    UnitType::Type { type_signature, type_offset }
                    | UnitType::SplitType { type_signature, type_offset } => {
                        self.info
                            .by_signature
                            .insert(type_signature.0, unit.first_id().saturating_add(type_offset.0 as Id));
                    }
                    _ => unit.skeleton = skeleton.take(),
                }
                self.info.units.push(unit);
            }
        }
        Ok(())
    }
}
