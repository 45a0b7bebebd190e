// A test double of NVRTC and of hiprtc. It compiles a program with the host's C++ compiler, after prelude.h
// and with its own target.cuh, to a shared object that only the fake driver can load. It keeps the objects in
// its build folder.
//
// A test can make copies of the library that differ from each other, by putting files beside them:
//   architectures  the compute capabilities that the copy knows, such as 75,86
//   broken         if this exists, every compilation fails
#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#include "image.h"
#include "settings.h"

using namespace fake;
namespace fs = std::filesystem;

namespace {

// With NVIDIA's numbers.
enum Result : int {
    SUCCESS = 0,
    INVALID_INPUT = 3,
    INVALID_PROGRAM = 4,
    INVALID_OPTION = 5,
    COMPILATION = 6,
    INTERNAL_ERROR = 11,
};

struct Failure {
    Result result;
    std::string log;
};

struct Program {
    std::string name;
    // The program and its headers, by name.
    std::map<std::string, std::string> files;
    std::string log;
    // Only one of these is made.
    std::string cubin, ptx;
};

struct Options {
    long capability = 52;
    // For a virtual architecture, NVRTC makes only PTX.
    bool makes_cubin = false;
    std::vector<std::string> flags = {"-std=c++17"};
};

constexpr const char* COMPILER_FLAGS[] = {
    "-O2",
    "-march=native",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-exceptions",
    // In place of `#pragma unroll`, which the host's compiler may ignore.
    "-fpeel-loops",
    // As on a GPU.
    "-fno-strict-aliasing",
    "-fsigned-char",
    "-fno-math-errno",
    "-fwrapv",
    "-nostdinc",
    // The prelude has the handlers, so UBSan's library is left out.
    "-fsanitize=alignment,bounds",
    "-fno-sanitize-recover=all",
    "-nodefaultlibs",
    "-Wl,-z,defs",
    // Fibers switch stacks behind the compiler's back.
    "-fno-stack-protector",
    "-Werror=return-type",
};

bool take_prefix(std::string& text, std::initializer_list<std::string_view> prefixes) {
    for (std::string_view prefix : prefixes) {
        if (!text.starts_with(prefix)) continue;
        text.erase(0, prefix.size());
        return true;
    }
    return false;
}

std::string read_file(const fs::path& path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) throw Failure{INTERNAL_ERROR, "fake NVRTC: cannot read " + path.string()};
    std::ostringstream contents;
    contents << file.rdbuf();
    return contents.str();
}

// Where this copy of the library lies.
fs::path own_folder() {
    Dl_info library;
    dladdr(reinterpret_cast<void*>(own_folder), &library);
    return fs::absolute(library.dli_fname).parent_path();
}

std::vector<int> known_architectures() {
    fs::path path = own_folder() / "architectures";
    std::string list = fs::exists(path) ? read_file(path) : "50,52,60,61,70,75,80,86,89,90,100,120";
    std::vector<int> architectures;
    for (const std::string& entry : split(list, ',')) architectures.push_back(parse_count(entry));
    return architectures;
}

Options parse_options(int count, const char* const* texts) {
    Options options;
    for (int index = 0; index < count; ++index) {
        std::string text = texts[index];
        bool known = true;
        if (take_prefix(text, {"--gpu-architecture=", "-arch="})) {
            options.makes_cubin = text.starts_with("sm_");
            known = take_prefix(text, {"sm_", "compute_"});
            options.capability = parse_count(text);
            known = known && std::ranges::count(known_architectures(), options.capability) > 0;
        } else if (take_prefix(text, {"--offload-arch="})) {
            options.makes_cubin = true;
            options.capability = parse_capability(text);
            // From gfx1000 on, a wave has 32 lanes.
            long generation = gfx_number(options.capability) >> 8;
            options.flags.push_back(generation >= 0x10 ? "-DFAKE_WAVE_LANES=32" : "-DFAKE_WAVE_LANES=64");
            options.flags.push_back("-D__" + text + "__");
            if (generation >= 0x11)
                options.flags.push_back(generation == 0x11 ? "-D__GFX11__" : "-D__GFX12__");
            options.flags.push_back("-I" BUILD_FOLDER);
        } else if (take_prefix(text, {"--std=", "-std="})) {
            options.flags.push_back("-std=" + text);
        } else if (take_prefix(text, {"--define-macro=", "-D"})) {
            options.flags.push_back("-D" + text);
        } else {
            // These change nothing that the fake can show.
            known = take_prefix(text, {"-O3", "--ptxas-options", "-Xptxas", "--fmad", "--ftz", "--prec-div",
                                       "--prec-sqrt", "--use_fast_math", "--generate-line-info", "-lineinfo",
                                       "--maxrregcount", "--restrict", "--extra-device-vectorization",
                                       "--device-as-default-execution-space"});
        }
        if (!known) throw Failure{INVALID_OPTION, std::string("fake NVRTC: unknown option ") + texts[index]};
    }
    return options;
}

fs::path build_folder() { return BUILD_FOLDER; }

void write_file(const fs::path& path, const std::string& contents) {
    fs::create_directories(path.parent_path());
    std::ofstream file(path, std::ios::binary);
    file << contents << std::flush;
    if (!file) throw Failure{INTERNAL_ERROR, "fake NVRTC: cannot write " + path.string()};
}

class FolderLock {
  public:
    explicit FolderLock(const fs::path& folder) : descriptor(open(folder.c_str(), O_RDONLY | O_CLOEXEC)) {
        while (flock(descriptor, LOCK_EX) != 0) {
            if (errno != EINTR) throw Failure{INTERNAL_ERROR, "fake NVRTC: cannot lock " + folder.string()};
        }
    }

    FolderLock(const FolderLock&) = delete;

    ~FolderLock() { close(descriptor); }

  private:
    int descriptor;
};

// Returns whether the command succeeded.
bool run_in(const fs::path& folder, std::vector<std::string> command, const fs::path& log) {
    std::vector<char*> arguments;
    for (std::string& argument : command) arguments.push_back(argument.data());
    arguments.push_back(nullptr);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addchdir_np(&actions, folder.c_str());
    int overwrite = O_WRONLY | O_CREAT | O_TRUNC;
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), overwrite, 0644);
    posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
    pid_t child;
    int error = posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    if (error != 0) {
        throw Failure{INTERNAL_ERROR, "fake NVRTC: cannot run " + command[0] + ": " + std::strerror(error)};
    }
    int status = -1;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
    }
    return status == 0;
}

// Compiles once for all the processes that want the same program. The others wait for the first.
std::string build_object(const Program& program, const std::vector<std::string>& flags) {
    std::string key = program.name + '\0';
    for (const auto& [name, contents] : program.files) key += name + '\0' + contents + '\0';
    for (const std::string& flag : flags) key += flag + '\0';
    fs::path folder = build_folder() / "programs" / std::to_string(hash_bytes(key));
    fs::path sources = folder / "sources", object = folder / "object.so", log = folder / "log";

    fs::create_directories(folder);
    FolderLock lock(folder);
    if (fs::exists(object)) return read_file(object);

    for (const auto& [name, contents] : program.files) write_file(sources / name, contents);
    // A compiler can outlive a process that was killed, so each process has an output of its own.
    fs::path partial = folder / ("partial." + std::to_string(getpid()));
    std::vector<std::string> command = {COMPILER};
    command.insert(command.end(), std::begin(COMPILER_FLAGS), std::end(COMPILER_FLAGS));
    command.insert(command.end(), flags.begin(), flags.end());
    command.insert(command.end(), {"-I.", "-include", build_folder() / "prelude.h", "-xc++", program.name,
                                   "-o", partial, "-lm", "-lc", "-lgcc"});
    if (!run_in(sources, command, log)) throw Failure{COMPILATION, read_file(log)};
    fs::rename(partial, object);
    return read_file(object);
}

// Each list of tensor types costs a compilation, so the lists of several usual types all become one. That
// hides a launch of a kernel which lacks one of these types, but the models with other types would show it.
void widen_types(std::string& source) {
    const std::string start = "#define TYPES(X)",
                      usual = " X(F32) X(F16) X(Q8_0) X(Q4_K) X(Q5_K) X(Q6_K) X(BF16)";
    if (!source.starts_with(start)) return;
    const size_t length = source.find('\n') - start.size();
    std::istringstream list(source.substr(start.size(), length));
    int count = 0;
    for (std::string type; list >> type; ++count) {
        if (usual.find(type) == std::string::npos) return;
    }
    if (count > 1) source.replace(start.size(), length, usual);
}

void compile(Program& program, Options options) {
    if (fs::exists(own_folder() / "broken")) throw Failure{INTERNAL_ERROR, "fake NVRTC: this copy is broken"};
    widen_types(program.files[program.name]);
    if (program.files.contains("target.cuh"))
        program.files["target.cuh"] = read_file(build_folder() / "target.cuh");
    // Unless the source asks for the architecture, one object serves them all.
    auto asks = [](const auto& file) { return file.second.find("__CUDA_ARCH__") != std::string::npos; };
    if (std::ranges::any_of(program.files, asks)) {
        options.flags.push_back("-D__CUDA_ARCH__=" + std::to_string(options.capability * 10));
    }
    std::string object = build_object(program, options.flags);
    ImageHeader header = {{},
                          static_cast<uint64_t>(options.capability),
                          !options.makes_cubin,
                          object.size(),
                          hash_bytes(object)};
    std::memcpy(header.magic, IMAGE_MAGIC, sizeof header.magic);
    std::string image = std::string(reinterpret_cast<const char*>(&header), sizeof header) + object;
    if (options.makes_cubin) program.cubin = image;
    else program.ptx = image + '\0';
}

// The files are written under their names, which must not lead out of the folder.
bool is_plain_name(const std::string& name) {
    return !name.empty() && name[0] != '/' && name[0] != '-' && name.find("..") == std::string::npos;
}

template <class Body> Result with_program(Program* program, const void* output, Body body) {
    if (!program) return INVALID_PROGRAM;
    if (!output) return INVALID_INPUT;
    body();
    return SUCCESS;
}

} // namespace

#pragma GCC visibility push(default)
extern "C" {

// The minor version changes with these sources, so a cache of CUBINs that is keyed by it is never stale.
Result nvrtcVersion(int* major, int* minor) {
    *major = 12;
    *minor = hash_bytes(BUILD_ID) % 1'000'000'000;
    return SUCCESS;
}

Result nvrtcGetNumSupportedArchs(int* count) {
    *count = known_architectures().size();
    return SUCCESS;
}

Result nvrtcGetSupportedArchs(int* architectures) {
    std::ranges::copy(known_architectures(), architectures);
    return SUCCESS;
}

const char* nvrtcGetErrorString(Result result) {
    switch (result) {
    case SUCCESS:
        return "NVRTC_SUCCESS";
    case INVALID_INPUT:
        return "NVRTC_ERROR_INVALID_INPUT";
    case INVALID_PROGRAM:
        return "NVRTC_ERROR_INVALID_PROGRAM";
    case INVALID_OPTION:
        return "NVRTC_ERROR_INVALID_OPTION";
    case COMPILATION:
        return "NVRTC_ERROR_COMPILATION";
    case INTERNAL_ERROR:
        return "NVRTC_ERROR_INTERNAL_ERROR";
    }
    return "NVRTC_ERROR unknown";
}

Result nvrtcCreateProgram(Program** created, const char* source, const char* name, int header_count,
                          const char* const* headers, const char* const* header_names) {
    if (!created) return INVALID_PROGRAM;
    if (!source || header_count < 0 || (header_count > 0 && !(headers && header_names))) return INVALID_INPUT;
    Program program;
    program.name = name && *name ? name : "default_program";
    // The program may have the name of a header that it includes, since NVRTC keeps the two apart.
    for (int index = 0; index < header_count; ++index) program.files[header_names[index]] = headers[index];
    while (program.files.contains(program.name)) program.name += ".main";
    program.files[program.name] = source;
    for (const auto& file : program.files) {
        if (!is_plain_name(file.first)) return INVALID_INPUT;
    }
    *created = new Program(std::move(program));
    return SUCCESS;
}

Result nvrtcDestroyProgram(Program** program) {
    if (!program || !*program) return INVALID_PROGRAM;
    delete *program;
    *program = nullptr;
    return SUCCESS;
}

Result nvrtcCompileProgram(Program* program, int option_count, const char* const* options) {
    if (!program) return INVALID_PROGRAM;
    program->log.clear();
    program->cubin.clear();
    program->ptx.clear();
    try {
        compile(*program, parse_options(option_count, options));
        return SUCCESS;
    } catch (const Failure& failure) {
        program->log = failure.log;
        return failure.result;
    } catch (const fs::filesystem_error& error) {
        program->log = std::string("fake NVRTC: ") + error.what();
        return INTERNAL_ERROR;
    }
}

// The size counts the final NUL.
Result nvrtcGetProgramLogSize(Program* program, size_t* bytes) {
    return with_program(program, bytes, [&] { *bytes = program->log.size() + 1; });
}

Result nvrtcGetProgramLog(Program* program, char* log) {
    return with_program(program, log, [&] { std::strcpy(log, program->log.c_str()); });
}

Result nvrtcGetCUBINSize(Program* program, size_t* bytes) {
    return with_program(program, bytes, [&] { *bytes = program->cubin.size(); });
}

Result nvrtcGetCUBIN(Program* program, char* image) {
    return with_program(program, image, [&] { std::ranges::copy(program->cubin, image); });
}

// The size counts the final NUL.
Result nvrtcGetPTXSize(Program* program, size_t* bytes) {
    return with_program(program, bytes, [&] { *bytes = program->ptx.size(); });
}

Result nvrtcGetPTX(Program* program, char* image) {
    return with_program(program, image, [&] { std::ranges::copy(program->ptx, image); });
}

#define ALIAS(name, original) decltype(original) name __attribute__((alias(#original)));
ALIAS(hiprtcVersion, nvrtcVersion)
ALIAS(hiprtcCreateProgram, nvrtcCreateProgram)
ALIAS(hiprtcDestroyProgram, nvrtcDestroyProgram)
ALIAS(hiprtcCompileProgram, nvrtcCompileProgram)
ALIAS(hiprtcGetProgramLogSize, nvrtcGetProgramLogSize)
ALIAS(hiprtcGetProgramLog, nvrtcGetProgramLog)
ALIAS(hiprtcGetCodeSize, nvrtcGetCUBINSize)
ALIAS(hiprtcGetCode, nvrtcGetCUBIN)

} // extern "C"
#pragma GCC visibility pop
