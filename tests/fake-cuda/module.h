// A loaded image: its kernels, and the variables that are their static shared memory.
#pragma once

#include <dlfcn.h>
#include <elf.h>

#include <memory>
#include <span>

#include "card.h"
#include "image.h"
#include "machine.h"

namespace fake {

struct SharedVariable {
    // From the module's anchor.
    ptrdiff_t offset;
    size_t bytes;
};

class Module {
  public:
    Card& card;
    // Those of all the kernels.
    std::vector<SharedVariable> shared_variables;
    unsigned char* (*attach)(Machine*);

    Module(Card& card, const char* image) : card(card) {
        require(image && std::strncmp(image, IMAGE_MAGIC, sizeof IMAGE_MAGIC) == 0, ERROR_INVALID_IMAGE);
        ImageHeader header;
        std::memcpy(&header, image, sizeof header);

        // An image that was cut short may end before its header says, and a system call survives that.
        require(file != nullptr, ERROR_OUT_OF_MEMORY, "cannot make a file in memory");
        int descriptor = fileno(file.get());
        ssize_t written = write(descriptor, image + sizeof header, header.object_bytes);
        require(written > 0 && static_cast<size_t>(written) == header.object_bytes, ERROR_INVALID_IMAGE);
        std::string object(written, '\0');
        require(pread(descriptor, object.data(), written, 0) == written, ERROR_INVALID_IMAGE);
        require(hash_bytes(object) == header.object_hash, ERROR_INVALID_IMAGE);

        long capability = header.capability;
        require(capability <= card.capability && (header.is_ptx || capability / 10 == card.capability / 10),
                ERROR_NO_BINARY_FOR_GPU, "the image was compiled for another compute capability");

        library.reset(dlopen(("/proc/self/fd/" + std::to_string(descriptor)).c_str(), RTLD_NOW));
        if (!library) throw Error{ERROR_INVALID_IMAGE, dlerror()};
        attach = reinterpret_cast<decltype(attach)>(dlsym(library.get(), "fake_attach"));
        find_shared_variables(object.data());
    }

    const Kernel& kernel(const std::string& name) const {
        void* symbol = dlsym(library.get(), ("fake_kernel_" + name).c_str());
        require(symbol != nullptr, ERROR_NOT_FOUND);
        return *static_cast<const Kernel*>(symbol);
    }

  private:
    void find_shared_variables(const char* object) {
        const auto& elf = *reinterpret_cast<const Elf64_Ehdr*>(object);
        std::span sections(reinterpret_cast<const Elf64_Shdr*>(object + elf.e_shoff), elf.e_shnum);
        ptrdiff_t anchor = 0;
        for (const Elf64_Shdr& section : sections) {
            if (section.sh_type != SHT_SYMTAB) continue;
            const char* names = object + sections[section.sh_link].sh_offset;
            std::span symbols(reinterpret_cast<const Elf64_Sym*>(object + section.sh_offset),
                              section.sh_size / sizeof(Elf64_Sym));
            for (const Elf64_Sym& symbol : symbols) {
                if (ELF64_ST_TYPE(symbol.st_info) != STT_TLS || symbol.st_size == 0) continue;
                ptrdiff_t offset = symbol.st_value;
                if (std::strcmp(names + symbol.st_name, "fake_shared_anchor") == 0) anchor = offset;
                else shared_variables.push_back({offset, symbol.st_size});
            }
        }
        for (SharedVariable& variable : shared_variables) variable.offset -= anchor;
    }

    // The loader knows a library by its path, so the descriptor in that path must outlive the library.
    std::unique_ptr<FILE, int (*)(FILE*)> file{fdopen(memfd_create("cubin", MFD_CLOEXEC), "r+"), std::fclose};
    std::unique_ptr<void, int (*)(void*)> library{nullptr, dlclose};
};

struct Function {
    Card& card;
    Module& module;
    std::string name;
    const Kernel& kernel;
    // Nothing says which variables are this kernel's, so these are the ones that it has been seen to write.
    std::vector<SharedVariable> shared_variables = {};

    size_t static_shared_bytes() const {
        size_t bytes = 0;
        for (const SharedVariable& variable : shared_variables) bytes += variable.bytes;
        return bytes;
    }
};

}  // namespace fake
